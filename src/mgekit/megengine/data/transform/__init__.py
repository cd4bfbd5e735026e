"""`megengine.data.transform`."""

# ruff: noqa: F401, F403
from mgekit.megengine.data.transform.meta_transform import PseudoTransform, Transform
from mgekit.megengine.data.transform.vision import *
