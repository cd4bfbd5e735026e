"""`megengine.core.tensor`."""
