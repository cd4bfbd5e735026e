"""`megengine.core.autodiff`."""
