"""Conversion between the bytes of each container and container-independent records."""
