"""3x3 convolutions by Winograd's algorithm, written as matrix products.

The image is split into tiles of 4 x 4 outputs, each of which reads 6 x 6 inputs. In a transformed
domain, a tile needs one multiplication for each of those inputs instead of nine for each output:
four times fewer. The transforms cost the same for any number of channels, so it is faster only
for wide layers. A small image has too few such tiles, and gets tiles of 2 x 2 outputs, which save
less. See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016).
"""

import functools
import math
from collections.abc import Container, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mgekit.dtypes import Array
from mgekit.graph.shapes import is_static, to_static_shape
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Graph, Node, Value
from mgekit.onnx_ir.rewrite import get_subgraphs, walk_nodes
from mgekit.onnx_ir.traits import DISCONTINUOUS
from mgekit.runtime.backends.onnxruntime.nchwc_kernels import (
    FilterPacker,
    emit_nchwc_node,
    pad_to_multiples,
    view_blocked_filters,
)

#: By tile side, the interpolation points other than infinity. These keep rounding errors small.
_POINTS = {4: (0, 0.625, -0.625, 1.5, -1.5), 2: (0, 1, -1)}
_MIN_CHANNELS = {4: 64, 2: 256}
#: With fewer tiles, reading the larger filters costs about what the multiplications save.
_MIN_TILES = {4: 40, 2: 16}
#: Wider vector units speed up the products, but neither the transforms nor that reading.
_MIN_CHANNELS_IF_WIDE, _MIN_TILES_IF_WIDE = 128, 40
#: Tiles are processed in bands of about this many bytes, which stay in the cache.
_BAND_BYTES = 1 << 21
_MAX_BANDS, _MIN_BAND_TILES = 32, 80
#: With `_MAX_BANDS` bands, the index tables of a band grow with the image.
_MAX_PIXELS = 1 << 21


@functools.cache
def _compute_transforms(side: int) -> tuple[Array, Array, Array]:
    """The 1-D transforms of the inputs, of the filters, and back to the outputs."""

    def build_vandermonde(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS[side], terms, increasing=True), np.eye(terms)[-1]])

    return (
        np.linalg.inv(build_vandermonde(side + 2)).T,
        build_vandermonde(3),
        build_vandermonde(side).T,
    )


def _has_512_bit_units(block: int | None) -> bool:
    """A block of 16 channels means that ONNX Runtime uses its AVX-512 kernels."""
    return block == 16


def _is_integer_valued(filters: Array) -> bool:
    """Such filters give exact counts, to which the transforms would add rounding noise."""
    return all((row.round() == row).all() for row in filters)


def find_eligible_convolutions(graph: Graph) -> set[Value]:
    """Return the outputs of the Conv nodes from which no path leads to a discontinuity.

    The rounding error of a tile is relative to its largest value, so exact zeros and ties become
    noise. That survives reductions and further layers, and a comparison would then see it.
    """
    sensitive: set[Value | None] = set()
    for node in reversed(graph.nodes):
        is_discontinuous = node.is_exact or node.op_type in DISCONTINUOUS
        if is_discontinuous or not sensitive.isdisjoint(node.outputs):
            sensitive.update(node.inputs, node.outputs)
        for body in get_subgraphs(node):
            sensitive.update(x for nested in walk_nodes(body) for x in nested.inputs)
    return {node.outputs[0] for node in graph.nodes if node.op_type == "Conv"} - sensitive


class Winograd:
    """Emits convolutions on NCHWc images, or on NHWC images if `block` is None.

    A NaN or an infinity spreads over its whole tile. So each convolution adds a value to
    `checksums`, which is finite only if that did not happen.
    """

    def __init__(
        self, filters: FilterPacker, block: int | None, eligible: Container[Value]
    ) -> None:
        self.filters, self.block, self._eligible = filters, block, eligible
        # Bands and layers of the same shape share these constants.
        self._get_tile_indices = functools.cache(_build_tile_indices)
        self._get_row_indices = functools.cache(_build_row_indices)
        self._get_output_indices = functools.cache(_build_output_indices)
        self._get_row_filters = functools.cache(_build_row_filters)
        self.checksums: list[Value] = []

    def choose_tile_side(self, node: Node, w: Array) -> int | None:
        """The side of the largest tiles that are faster than direct convolution, if any are."""
        dims = node.outputs[0].dims
        is_supported = w.shape[2:] == (3, 3) and set(node.attributes) <= {"kernel_shape", "pads"}
        if not (is_supported and node.outputs[0] in self._eligible and dims and is_static(dims)):
            return None
        batch, _, height, width = to_static_shape(dims)
        if min(height, width) <= 4 or batch * height * width > _MAX_PIXELS:
            return None
        if max(node.attributes.get("pads", [0])) > 2:  # a band might contain only padding
            return None
        for side, min_channels in _MIN_CHANNELS.items():
            tile_count = batch * math.ceil(height / side) * math.ceil(width / side)
            min_tiles = _MIN_TILES[side]
            if _has_512_bit_units(self.block):
                min_channels = max(min_channels, _MIN_CHANNELS_IF_WIDE)
                min_tiles = _MIN_TILES_IF_WIDE
            if min(w.shape[:2]) >= min_channels and tile_count >= min_tiles:
                return None if _is_integer_valued(w) else side
        return None

    def convolve(
        self, g: Emitter, node: Node, side: int, x: Value, w: Array, bias: Array | None
    ) -> Value:
        block, positions = self.block, (side + 2) ** 2
        outputs, inputs = (n + -n % (block or 1) for n in w.shape[:2])
        lanes = block or inputs, block or outputs
        shape = (positions * outputs, inputs, 1, 1) if block else (positions, inputs, outputs)
        filters = g.const(self.filters.schedule_packing(shape, _transform_filters, w, side, *lanes))
        terms = None
        if bias is not None:
            terms = g.const(_transform_bias(pad_to_multiples(bias, lanes[1]), side))
        batch, _, height, width = to_static_shape(node.outputs[0].dims or ())
        top, left = node.attributes.get("pads", (0, 0))[:2]
        input_shape = batch, inputs, height + 2 - 2 * top, width + 2 - 2 * left
        step, parts = _choose_band_height(side, batch, height, width, max(inputs, outputs)), []
        for start in range(0, height, step):
            rows = min(step, height - start)
            below, right = start + rows + -rows % side - height + top, left + -width % side
            y = self._transform_input(g, side, x, input_shape, (top - start, left, below, right))
            if block:
                y = g.op("Reshape", y, [1, positions * inputs, 1, -1])
                y = emit_nchwc_node(g, "Conv", y, filters, terms, group=positions)
            else:
                y = g.op("MatMul", g.op("Reshape", y, [positions, -1, inputs]), filters)
                y = y + g.reshape(terms, [positions, 1, -1]) if terms else y
            # The dense transform spreads a non-finite input to every position of its tile, and the
            # product to every output channel, so one channel block of one position detects it.
            if block:
                probe = g.op("Slice", y, [0], [block], [1])
            else:
                probe = g.op("Slice", y, [0, 0], [1, 1], [0, 2])
            self.checksums.append(g.op("ReduceSum", probe, keepdims=0))
            y = self._apply_2d_transform(g, _compute_transforms(side)[2], y)
            indices = self._get_output_indices(side, batch, outputs // lanes[1], rows, width)
            parts.append(_gather_rows(g, y, lanes[1], indices))
        y = g.op("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]
        return g.op("Reshape", y, [batch, -1, height, width]) if block else y

    def _transform_input(
        self, g: Emitter, side: int, x: Value, shape: Sequence[int], pads: Sequence[int]
    ) -> Value:
        """Return (position, block, tile) for a band of `x`, which negative `pads` slice out."""
        (batch, channels, height, width), (top, left, bottom, right) = shape, pads
        lanes, transform = self.block or channels, _compute_transforms(side)[0]
        band_shape = batch, channels // lanes, top + height + bottom, left + width + right
        rows = g.op("Reshape", x, [-1, height, width * lanes])
        if not self.block or _has_512_bit_units(self.block):
            y = g.op("Pad", rows, [0, top, left * lanes, 0, bottom, right * lanes])
            y = _gather_rows(g, y, lanes, self._get_tile_indices(side, *band_shape))
            return self._apply_2d_transform(g, transform, y)
        # Gathering single pixels is slow. Depthwise convolutions transform along the rows instead,
        # and then whole rows of tiles can be gathered.
        if min(top, bottom) < 0:
            rows = g.op("Slice", rows, [max(-top, 0)], [height + min(bottom, 0)], [1])
            x = g.op("Reshape", rows, [batch, channels, -1, width])
        attributes = {"pads": [max(pad, 0) for pad in pads], "strides": [1, side]}
        columns = [
            emit_nchwc_node(g, "Conv", x, w, group=channels, **attributes)
            for w in self._get_row_filters(side, channels, lanes)
        ]
        indices = self._get_row_indices(side, *band_shape[:3])
        y = _gather_rows(
            g, g.op("Concat", *columns, axis=0), (band_shape[3] - 2) // side * lanes, indices
        )
        return g.op("MatMul", g.const(transform, "float32"), g.op("Reshape", y, [side + 2, -1]))

    def _apply_2d_transform(self, g: Emitter, transform: Array, x: Value) -> Value:
        after, before = transform.shape
        if _has_512_bit_units(self.block):  # then a second pass costs more than it saves
            matrix = g.const(np.kron(transform, transform), "float32")
            return g.op("MatMul", matrix, g.op("Reshape", x, [before**2, -1]))
        matrix = g.const(transform, "float32")
        x = g.op("MatMul", matrix, g.op("Reshape", x, [before, -1]))
        return g.op("MatMul", matrix, g.op("Reshape", x, [after, before, -1]))


def _build_row_filters(side: int, channels: int, block: int) -> list[Array]:
    """For each column of a tile, the blocked depthwise filter that computes it from a row."""
    rows = _compute_transforms(side)[0].astype(np.float32)
    return [
        np.tile(row.repeat(block), channels // block).reshape(channels, 1, 1, -1) for row in rows
    ]


def _transform_filters(result: Array, w: Array, side: int, inputs: int, outputs: int) -> None:
    """For each position of a tile, the filters of a 1x1 convolution, in blocks of those sizes."""
    filter_transform = _compute_transforms(side)[1]
    matrix = np.kron(filter_transform, filter_transform).astype(np.float32)
    blocks = view_blocked_filters(pad_to_multiples(w, outputs, inputs), outputs, inputs)
    result = result.reshape(len(matrix), len(blocks), -1, outputs)
    # Many small products, since a large one would wake BLAS's threads, which then spin.
    with np.errstate(all="ignore"):
        for i, block in enumerate(blocks):
            taps = block.transpose(0, 3, 1, 2, 4).reshape(-1, 9, outputs)
            np.matmul(matrix, taps, out=result[:, i].swapaxes(0, 1))


def _transform_bias(bias: Array, side: int) -> Array:
    """The bias in the transformed domain, from which each output gets `bias`."""
    ones = np.append(np.linalg.solve(_compute_transforms(side)[2][:, :side], np.ones(side)), [0, 0])
    return np.outer(np.outer(ones, ones), bias).astype(np.float32).ravel()


def _choose_band_height(side: int, batch: int, height: int, width: int, channels: int) -> int:
    tile_rows = math.ceil(height / side)
    tiles = batch * tile_rows * math.ceil(width / side)
    bands = math.ceil(tiles * (side + 2) ** 2 * channels * 4 / _BAND_BYTES)
    return side * math.ceil(tile_rows / max(1, min(bands, _MAX_BANDS, tiles // _MIN_BAND_TILES)))


def _gather_rows(g: Emitter, x: Value, lanes: int, table: Array) -> Value:
    return g.op("Gather", g.op("Reshape", x, [-1, lanes]), table)


def _build_tile_indices(side: int, batch: int, blocks: int, height: int, width: int) -> Array:
    """Gather indices from a padded band to (position, block, tile)."""
    tiles = sliding_window_view(
        _create_index_grid(batch, blocks, height, width), [side + 2] * 2, (2, 3)
    )
    return tiles[:, :, ::side, ::side].transpose(4, 5, 1, 0, 2, 3).ravel()


def _build_row_indices(side: int, batch: int, blocks: int, height: int) -> Array:
    """Gather indices from one padded band for each column to (position, block, row of tiles)."""
    rows = sliding_window_view(_create_index_grid(side + 2, batch, blocks, height), side + 2, 3)
    return rows[:, :, :, ::side].transpose(4, 0, 2, 1, 3).ravel()


def _build_output_indices(side: int, batch: int, blocks: int, height: int, width: int) -> Array:
    """Gather indices from (position, block, tile) to an image."""
    tile_rows, tile_columns = math.ceil(height / side), math.ceil(width / side)
    tiles = _create_index_grid(side, side, blocks, batch, tile_rows, tile_columns)
    image = tiles.transpose(3, 2, 4, 0, 5, 1).reshape(batch * blocks, tile_rows * side, -1)
    return image[:, :height, :width].copy()


def _create_index_grid(*shape: int) -> Array:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
