"""MegEngine's `.mge` file."""
