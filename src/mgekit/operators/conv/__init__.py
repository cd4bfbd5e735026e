"""Convolutions, in every layout and fused form."""
