"""NumPy kernels and ONNX attributes for canonical convolutions of any rank."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mgekit.dtypes import Array
from mgekit.graph.shapes import Shape, is_static, to_static_shape
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.conv.geometry import Geometry

#: An im2col buffer of this many elements stays in the cache.
_CHUNK_ELEMENTS = 1 << 19
#: With fewer columns, a matrix product is bound by reading the filters.
_MIN_CHUNK_PIXELS = 1024


def correlate(geo: Geometry, x: Array, w: Array) -> Array:
    """Unroll the windows into columns (im2col), and multiply by the filters of each group."""
    groups, outputs, inputs, *window = to_static_shape(geo.get_filter_dims(w.shape))
    y = np.empty(to_static_shape(geo.infer_output_dims(x.shape, w.shape)), x.dtype)
    rank, depth, pixel_count = len(window), inputs * math.prod(window), math.prod(y.shape[2:])
    if any(geo.pads):
        x = np.pad(x, [(0, 0), (0, 0), *((pad, pad) for pad in geo.pads)])
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(window, geo.dilations)]
    space = range(2, 2 + rank)
    views: Any = sliding_window_view(x, spans, tuple(space))
    views = views[(..., *(slice(None, None, step) for step in geo.strides + geo.dilations))]
    views = views.transpose(0, 1, *(axis + rank for axis in space), *space)
    rows = w.reshape(groups, outputs, depth)
    if not y.size:
        return y
    # A chunk is several whole images, or a band of one image along its first spatial axis.
    chunk_pixels = max(_MIN_CHUNK_PIXELS, _CHUNK_ELEMENTS // max(1, groups * depth))
    height, row_pixels = y.shape[2], pixel_count // y.shape[2]
    image_count, row_count = max(1, chunk_pixels // pixel_count), max(1, chunk_pixels // row_pixels)
    product = y.reshape(len(y), groups, outputs, pixel_count)
    for image, row in itertools.product(range(0, len(y), image_count), range(0, height, row_count)):
        images, band = slice(image, image + image_count), slice(row, row + row_count)
        result = product[images, :, :, band.start * row_pixels : band.stop * row_pixels]
        part = views[(images, *[slice(None)] * (1 + rank), band)]
        np.matmul(rows, part.reshape(len(part), groups, depth, result.shape[-1]), out=result)
    return y


def correlate_transposed(geo: Geometry, w: Array, y: Array, shape: Sequence[int]) -> Array:
    """The transpose of `correlate`: each element of `y` adds a window to a tensor of `shape`."""
    groups, outputs, inputs, *window = to_static_shape(geo.get_filter_dims(w.shape))
    batch, counts = len(y), y.shape[2:]
    rows = w.reshape(groups, outputs, inputs * math.prod(window)).mT
    columns = rows @ y.reshape(batch, groups, outputs, math.prod(counts))
    columns = columns.reshape(batch, groups * inputs, *window, *counts)
    x: Any = np.zeros((*shape[:2], *(n + 2 * pad for n, pad in zip(shape[2:], geo.pads))), y.dtype)
    for tap in np.ndindex(*window):
        steps = zip(tap, geo.dilations, counts, geo.strides)
        slices = [slice(i * d, i * d + n * s, s) for i, d, n, s in steps]
        x[(..., *slices)] += columns[(slice(None), slice(None), *tap)]
    return x[(..., *(slice(pad, pad + n) for n, pad in zip(shape[2:], geo.pads)))]


def get_onnx_attributes(geo: Geometry, w: Shape) -> dict[str, Any]:
    """Return the attributes that ONNX's convolutions share, omitting defaults."""
    groups, _, _, *window = geo.get_filter_dims(w)
    return {
        "kernel_shape": window if is_static(window) else None,
        "strides": geo.strides if max(geo.strides) > 1 else None,
        "pads": geo.pads * 2 if any(geo.pads) else None,
        "dilations": geo.dilations if max(geo.dilations) > 1 else None,
        "group": None if groups == 1 else int(groups),
    }


def lower_filter(g: Emitter, geo: Geometry, w: Value, dims: Shape) -> Value:
    """Merge the group axis into the output channels, as ONNX requires."""
    if not geo.grouped:
        return w
    if is_static(dims[2:]):
        return g.reshape(w, [-1, *to_static_shape(dims[2:])])
    return g.op("Reshape", w, g.op("Concat", [-1], g.op("Shape", w, start=2), axis=0))
