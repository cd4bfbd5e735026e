"""Numerical comparison of a model with its conversion or with another model."""
