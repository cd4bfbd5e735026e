"""Transforms of images and their annotations."""

# ruff: noqa: F403
from mgekit.megengine.data.transform.vision.transform import *
from mgekit.megengine.data.transform.vision.transform import __all__ as __all__
