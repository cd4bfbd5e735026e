"""`megengine.core.ops`."""
