"""The converters from the nodes of the lowered IR to TFLite operators.

A converter takes a node's inputs as `View`s, with None for an omitted one, and its attributes as
keyword arguments. It raises `UnsupportedError` for a form that TFLite cannot express.
"""

from mgekit.export.tflite.converters import (
    arithmetic_ops,
    indexing_ops,
    layer_ops,
    resize_ops,
    shape_ops,
)
from mgekit.export.tflite.converters.converter_registry import CONVERTERS

__all__ = ["CONVERTERS", "arithmetic_ops", "indexing_ops", "layer_ops", "resize_ops", "shape_ops"]
