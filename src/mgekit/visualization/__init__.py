"""Diagrams of a model: construction, layout and rendering."""
