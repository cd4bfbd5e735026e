"""`megengine.utils`."""
