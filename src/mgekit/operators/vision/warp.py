"""WarpPerspective, its backward operators, and WarpAffine.

A matrix maps the column and row of an output pixel to its source point. For float32 and
uint8 NHWC images of up to 3 channels MegEngine follows OpenCV: it has more modes there, and it
rounds each point, in double precision, to 1/32 of a pixel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import FLOAT32, INT32, UINT8, Array, DType
from mgekit.errors import GraphError
from mgekit.graph.interpreter import Context, build_numpy_runner
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, is_static, to_static_shape, unify_dims, unify_shapes
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.arithmetic import clip, floor, round_to_even, where
from mgekit.operators.core.checks import (
    check_choice,
    check_dtype,
    check_float,
    check_input_count,
    check_not_empty,
    check_rank,
)
from mgekit.operators.core.layouts import convert_dims_from_nchw, convert_dims_to_nchw
from mgekit.operators.core.shape import (
    ShapeLike,
    as_shape_var,
    broadcast_to,
    concat,
    expand_dims,
    reshape,
    shape_of,
    stack,
)
from mgekit.operators.core.tensors import VarLike, as_var, constant, input
from mgekit.operators.indexing.padding import pad
from mgekit.operators.linalg.matmul import matmul
from mgekit.operators.vision.images import (
    create_coordinates,
    from_nhwc,
    from_pixel_values,
    parse_output_size,
    to_nhwc,
)
from mgekit.operators.vision.sampling import SamplePoints, check_border, guard_batch_index

__all__ = ["warp_affine", "warp_perspective"]

# The formats that convert as they warp: that of the input, and that of the result.
_CONVERSIONS = {
    "NHWC_NCHW": ("NHWC", "NCHW"),
    "NHWC_NCHW4_IC_SMALL": ("NHWC", "NCHW4"),
    "NCHW_NCHW4_IC_SMALL": ("NCHW", "NCHW4"),
}


def warp_perspective(
    x: VarLike,
    mat: VarLike,
    out_shape: ShapeLike,
    mat_idx: VarLike = None,
    border_mode: str = "replicate",
    border_val: float = 0.0,
    format: str = "NCHW",
    interp_mode: str = "linear",
) -> Var:
    """Each 3x3 matrix maps an output pixel's (column, row, 1) to its source point in the image.

    `mat_idx` says which image each matrix reads. The borders are those of `remap`. NHWC images of
    up to 3 channels also take the modes "nearest", "cubic" and "lanczos4".

    Args:
        x: The images.
        mat: The matrices.
        out_shape: The height and width of the result.
        mat_idx: An image index for each matrix. By default, matrix i reads image i.
        border_mode: How to extend the image: "replicate", "reflect", "reflect_101", "wrap" or
            "constant".
        border_val: The value outside the image, for "constant".
        format: "NCHW" or "NHWC".
        interp_mode: The interpolation mode.
    """
    param = params.WarpPerspective(interp_mode.upper(), border_mode.upper(), format, border_val)
    index = [] if mat_idx is None else [as_var(mat_idx).astype(INT32)]
    inputs = [as_var(x), as_var(mat).astype(FLOAT32), *index, as_shape_var(out_shape)]
    return apply("WarpPerspective", inputs, param)


def warp_affine(
    x: VarLike,
    mat: VarLike,
    out_shape: ShapeLike,
    border_mode: str = "replicate",
    border_val: float = 0.0,
    format: str = "NHWC",
    interp_mode: str = "linear",
) -> Var:
    """`warp_perspective` for 2x3 matrices. As in MegEngine, the default format is NHWC.

    Args:
        x: The images.
        mat: A 2x3 matrix for each image.
        out_shape: The height and width of the result.
        border_mode: How to extend the image: "replicate", "reflect", "reflect_101", "wrap" or
            "constant".
        border_val: The value outside the image, for "constant".
        format: "NCHW" or "NHWC".
        interp_mode: The interpolation mode.
    """
    param = params.WarpAffine(interp_mode.upper(), border_mode.upper(), border_val, format)
    x = as_var(x)
    # With a float16 image, MegEngine would read the matrices as float16 too.
    image = x.astype(FLOAT32) if x.dtype.is_float else x
    inputs = [image, as_var(mat).astype(FLOAT32), as_shape_var(out_shape)]
    return apply("WarpAffine", inputs, param).astype(x.dtype)


@dataclass(frozen=True)
class _WarpGrid:
    """The matrices' entries and the outputs' positions, which broadcast to (N, height, width).

    They are variables, arrays or ONNX values, so that the formulas are written once.
    """

    matrix: list[list[Any]]
    rows: Any
    columns: Any

    def project_coordinates(self) -> list[Any]:
        return [a * self.columns + b * self.rows + c for a, b, c in self.matrix]

    def compute_points(self) -> list[Any]:
        """Return the source columns and rows."""
        column, row, *depth = self.project_coordinates()
        return [column / depth[0], row / depth[0]] if depth else [column, row]

    def compute_rounded_points(
        self, steps: int, functions: dict[str, Callable[..., Any]]
    ) -> list[Any]:
        """Return the source points as OpenCV rounds them, to 1 / `steps` of a pixel."""
        round_nearest, round_down, select = (
            functions[name] for name in ("round", "floor", "where")
        )
        if len(self.matrix) == 3:
            column, row, depth = self.project_coordinates()
            scale = select(depth * depth > 0, steps / depth, 0.0)
            return [round_nearest(column * scale) / steps, round_nearest(row * scale) / steps]
        fine = [
            round_nearest(a * self.columns * 1024) + round_nearest((b * self.rows + c) * 1024)
            for a, b, c in self.matrix
        ]
        return [round_down(point * (steps / 1024) + 0.5) / steps for point in fine]


def _create_grid(mat: Var, height: Var, width: Var) -> _WarpGrid:
    mat = expand_dims(mat.astype(FLOAT32), (1, 2))
    matrix = [[mat[..., i, j] for j in range(3)] for i in range(int(mat.dims[3]))]
    return _WarpGrid(matrix, expand_dims(create_coordinates(height), 1), create_coordinates(width))


def _get_batch_indices(x: Var, mat: Var, index: Var | None) -> Var:
    batch = (
        create_coordinates(shape_of(mat, 0), INT32)
        if index is None
        else guard_batch_index(index, x)
    )
    return expand_dims(batch, (1, 2))


def _get_formats(p: Any) -> tuple[str, str]:
    return _CONVERSIONS.get(p.format, (p.format, p.format))


def _get_border_mode(p: Any) -> str:
    return str(p.border_mode if isinstance(p, params.WarpAffine) else p.bmode)


def _infer_warp_shape(image: Shape, mat: Var, index: Var | None, size: Shape, p: Any) -> Shape:
    check_border(_get_border_mode(p))
    source, target = _get_formats(p)
    n, c, *old = convert_dims_to_nchw(image, source)
    check_not_empty("the image", old)
    check_float("mat", mat)
    if index is not None:
        check_rank("mat_idx", index, 1)
        check_dtype("mat_idx", index, INT32)
        n = index.dims[0]
    rows = 2 if isinstance(p, params.WarpAffine) else 3
    n = unify_shapes(mat.dims, (n, rows, 3), "the actual and expected shapes of mat")[0]
    if p.format.endswith("IC_SMALL"):
        if isinstance(c, int) and c > 4:
            raise GraphError(f"the format {p.format} requires at most 4 channels, got {c}")
        c = 4
    return convert_dims_from_nchw((n, c, *size), target)


def _split_operands(op: Operator, inputs: Any) -> tuple[list[Any], Any, Any, Any]:
    """Return the images (one batch or several single ones), mat, mat_idx or None, and the size."""
    *images, mat, size = inputs
    if len(inputs) > 3 and op.inputs[-2].ndim != 3:
        return images[:-1], images[-1], mat, size
    return images, mat, None, size


@register("WarpPerspective", "WarpAffine")
class Warp(Rules):
    interpolates_pixels = True

    def dtypes(self, op: Operator, x: Var, mat: Var, *others: Var) -> DType:
        dtype = op.config.output_dtype or x.dtype
        is_uint8 = x.dtype.storage_name == "uint8" and x.dtype.bits == 8
        converts = is_uint8 and (dtype == FLOAT32 or dtype.name == "qint8")
        if dtype != x.dtype and not converts:
            raise GraphError(
                f"the output dtype must be {x.dtype}, or float32 or qint8 for a uint8 input, "
                f"got {dtype}"
            )
        return dtype

    def shapes(self, op: Operator, *inputs: Var) -> Shape:
        (x, *others), mat, index, size = _split_operands(op, inputs)
        if op.type == "WarpAffine":
            check_input_count(op, 3)
        dims, mode = x.dims, op.param.imode
        for other in others:
            dims = unify_shapes(dims, other.dims, "the shapes of the images")
        if others:
            dims = (
                unify_dims(dims[0], 1, "the actual and required batch sizes of each image")
                + len(others),
                *dims[1:],
            )
        shape = _infer_warp_shape(dims, mat, index, parse_output_size(size), op.param)
        if mode != "LINEAR":
            is_supported = mode != "AREA" and (not is_static(dims[3:]) or self._is_opencv_path(op))
            if not is_supported:
                raise GraphError(
                    "the interpolation mode must be LINEAR, or NEAREST, CUBIC or LANCZOS4 for "
                    "float32 "
                    f"or uint8 NHWC images of up to 3 channels, got {mode}"
                )
        return shape

    def _is_opencv_path(self, op: Operator) -> bool:
        (x, *others), *_ = _split_operands(op, op.inputs)
        is_supported = op.param.format == "NHWC" and x.dtype in (FLOAT32, UINT8) and not others
        return is_supported and x.dims[3] <= 3

    def _get_subpixel_count(self, op: Operator) -> int:
        return 1 if op.param.imode == "NEAREST" else 32

    def _sample_images(self, op: Operator, columns: Var, rows: Var) -> Var:
        """Sample the images at the source points."""
        images, mat, index, _ = _split_operands(op, op.inputs)
        x, p, dtype = concat(images), op.param, op.output.dtype
        (source, target), border, fill = _get_formats(p), _get_border_mode(p), p.border_val
        opencv = self._is_opencv_path(op)
        if opencv:  # its coordinates are int16
            columns, rows = (clip(point, -(2**15), 2**15 - 1) for point in (columns, rows))
            fill = int(np.nan_to_num(fill)) % 256 if dtype == UINT8 else fill
        if index is None and p.format == "NCHW" and x.dtype == FLOAT32:
            param = params.Remap("LINEAR", border, "NCHW", fill)
            y = apply("Remap", [x, stack([columns, rows], 3)], param)
            return _replace_non_finite(y, fill) if border == "CONSTANT" else y
        x = to_nhwc(x, source)
        y = SamplePoints(
            _get_batch_indices(x, mat, index), rows, columns, border, fill, p.imode
        ).sample(x)
        if border == "CONSTANT" and dtype.is_float and not opencv:
            y = _replace_non_finite(y, fill)
        if dtype == x.dtype:
            y = from_pixel_values(y, dtype)
        elif dtype.is_float:
            y = (y - x.dtype.zero_point) * x.dtype.scale if x.dtype.is_quantized else y
        else:
            y = from_pixel_values(y - (x.dtype.zero_point if x.dtype.is_quantized else 128), dtype)
        if p.format.endswith("IC_SMALL"):
            y = pad(y, [(0, 0)] * 3 + [(0, 4 - int(x.dims[3]))])
        return from_nhwc(y, target)

    def decompose(self, op: Operator, *inputs: Var) -> Var:
        _, mat, _, size = _split_operands(op, inputs)
        grid = _create_grid(mat, size[0], size[1])
        points = grid.compute_points()
        if self._is_opencv_path(op):
            functions: Any = {"round": round_to_even, "floor": floor, "where": where}
            rounded = grid.compute_rounded_points(self._get_subpixel_count(op), functions)
            # The correction passes through integers, so that the gradient ignores the rounding.
            shifts = [((new - old) * 2**24).astype(INT32) for old, new in zip(points, rounded)]
            points = [old + shift / 2**24 for old, shift in zip(points, shifts)]
        return self._sample_images(op, *points)

    def _build_sampling_graph(self, op: Operator) -> tuple[list[Var], Var]:
        """Return inputs for the points, which need float64 outside the graph, and the output."""
        points = [input(name, FLOAT32, op.output.dims[:3]) for name in ("columns", "rows")]
        return points, self._sample_images(op, *points)

    def kernel(self, op: Operator, *arrays: Array) -> Array:
        if not self._is_opencv_path(op):
            return NotImplemented
        _, mat, _, (height, width) = _split_operands(op, arrays)
        entries = mat.astype(np.float64).transpose(1, 2, 0)[..., None, None]
        grid = _WarpGrid(list(entries), np.arange(height)[:, None], np.arange(width))
        functions: Any = {"round": np.rint, "floor": np.floor, "where": np.where}
        points = [
            x.astype(np.float32)
            for x in grid.compute_rounded_points(self._get_subpixel_count(op), functions)
        ]
        inputs, y = self._build_sampling_graph(op)
        return build_numpy_runner([*op.inputs, *inputs], [y], Context())([*arrays, *points])[0]

    def lower(self, op: Operator, g: Emitter, *values: Value) -> Value:
        if self._is_align_corners_resize(op):
            attributes: Any = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
            return g.op("Resize", values[0], None, None, list(op.output.dims), **attributes)
        if not self._is_opencv_path(op):
            return NotImplemented

        def gather_entry(x: Value, i: int, axis: int) -> Value:
            return g.op("Gather", x, g.const(i, "int64"), axis=axis)

        _, mat, _, size = _split_operands(op, values)
        mat = g.op("Unsqueeze", g.cast(mat, "float64"), [1, 2])
        count = 2 if op.type == "WarpAffine" else 3
        matrix = [
            [gather_entry(gather_entry(mat, i, 3), j, 3) for j in range(3)] for i in range(count)
        ]
        rows, columns = (
            g.op("Range", 0, gather_entry(g.cast(size, "float64"), i, 0), 1) for i in (0, 1)
        )
        functions: Any = {
            "round": lambda x: g.op("Round", x),
            "floor": lambda x: g.op("Floor", x),
            "where": lambda *operands: g.op("Where", *operands),
        }
        grid = _WarpGrid(matrix, g.op("Unsqueeze", rows, [1]), columns)
        points = [
            g.cast(x, FLOAT32)
            for x in grid.compute_rounded_points(self._get_subpixel_count(op), functions)
        ]
        inputs, y = self._build_sampling_graph(op)
        return g.emit([y], dict(zip([*op.inputs, *inputs], [*values, *points])))[0]

    def _is_align_corners_resize(self, op: Operator) -> bool:
        """Whether it only resizes, which is how MegEngine interpolates with aligned corners."""
        x, mat, *others = op.inputs
        is_simple_warp = len(others) == 1 and op.param.format == "NCHW" and x.dtype.is_float
        if not is_simple_warp or mat.value is None or _get_border_mode(op.param) != "REPLICATE":
            return False
        old, new = (np.array(to_static_shape(var.dims[:1:-1])) for var in (x, op.output))
        expected_matrix = np.diag([*((old - 1) / np.maximum(new - 1, 1)), 1])[: mat.value.shape[1]]
        return np.allclose(mat.value, expected_matrix, rtol=2e-7, atol=0)

    def gradient(self, op: Operator, dy: Var) -> list[Var]:
        (x, *others), mat, index, _ = _split_operands(op, op.inputs)
        if op.type == "WarpAffine" or others or op.param.format != "NCHW" or x.dtype != FLOAT32:
            return NotImplemented
        matrices = [mat] if index is None else [mat, index]
        return [
            apply("WarpPerspectiveBackwardData", [*matrices, dy, x], op.param),
            apply("WarpPerspectiveBackwardMat", [x, *matrices, dy], op.param),
        ]


def _replace_non_finite(x: Var, fill: float) -> Var:
    return where(abs(x) < float("inf"), x, float(fill))


def _check_backward(p: Any, x: Var, mat: Var, index: Var | None, dy: Var) -> None:
    check_choice("format", p.format, "NCHW")
    check_choice("the interpolation mode", p.imode, "LINEAR")
    check_rank("dy", dy, 4)
    check_float("dy", dy)
    unify_shapes(
        dy.dims,
        _infer_warp_shape(x.dims, mat, index, dy.dims[2:], p),
        "the shapes of dy and the forward output",
    )


def _create_backward_points(
    p: Any, x: Var, mat: Var, index: Var | None, dy: Var
) -> tuple[_WarpGrid, SamplePoints]:
    grid = _create_grid(mat, shape_of(dy, 2), shape_of(dy, 3))
    columns, rows = grid.compute_points()
    return grid, SamplePoints(
        _get_batch_indices(x, mat, index), rows, columns, p.bmode, p.border_val
    )


@register()
class WarpPerspectiveBackwardData(Rules):
    def _split_inputs(self, mat: Var, *others: Var) -> tuple[Var, Var, Var | None, Var]:
        index, dy, x = others if len(others) == 3 else (None, *others)
        assert x is not None and dy is not None
        return x, mat, index, dy

    def dtypes(self, op: Operator, *inputs: Var) -> DType:
        return inputs[-2].dtype

    def shapes(self, op: Operator, *inputs: Var) -> Shape:
        _check_backward(op.param, *self._split_inputs(*inputs))
        return inputs[-1].dims

    def decompose(self, op: Operator, *inputs: Var) -> Var:
        x, mat, index, dy = self._split_inputs(*inputs)
        _, points = _create_backward_points(op.param, x, mat, index, dy)
        return from_nhwc(
            points.compute_image_gradient(to_nhwc(dy).astype(FLOAT32), to_nhwc(x))
        ).astype(dy.dtype)


@register()
class WarpPerspectiveBackwardMat(Rules):
    def _split_inputs(self, x: Var, mat: Var, *others: Var) -> tuple[Var, Var, Var | None, Var]:
        index, dy = others if len(others) == 2 else (None, *others)
        assert dy is not None
        return x, mat, index, dy

    def dtypes(self, op: Operator, x: Var, mat: Var, *others: Var) -> DType:
        return mat.dtype

    def shapes(self, op: Operator, *inputs: Var) -> Shape:
        _check_backward(op.param, *self._split_inputs(*inputs))
        return inputs[1].dims

    def decompose(self, op: Operator, *inputs: Var) -> Var:
        x, mat, index, dy = self._split_inputs(*inputs)
        grid, points = _create_backward_points(op.param, x, mat, index, dy)
        column_gradient, row_gradient = points.compute_coordinate_gradients(
            to_nhwc(dy).astype(FLOAT32), to_nhwc(x)
        )
        by_depth = -(column_gradient * points.columns + row_gradient * points.rows)
        by_projection = stack([column_gradient, row_gradient, by_depth], 1) / expand_dims(
            grid.project_coordinates()[2], 1
        )
        size = shape_of(dy)[2:]
        outputs = [broadcast_to(part, size) for part in (grid.columns, grid.rows, constant(1.0))]
        terms = reshape(
            _replace_non_finite(by_projection, 0), [shape_of(mat, 0), 3, size[0] * size[1]]
        )
        return matmul(terms, reshape(stack(outputs, 2), [-1, 3])).astype(mat.dtype)
