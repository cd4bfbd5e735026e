"""Operators that read or change a shape, or create a tensor from a shape."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mgekit.dtypes import FLOAT32
from mgekit.frontends.onnx.converter_registry import (
    NodeContext,
    register_converter,
    require_choice,
    require_supported,
)
from mgekit.frontends.onnx.dim_arithmetic import (
    DimValue,
    compute_max,
    create_iota,
    get_symbolic_dim,
    infer_non_negative,
    is_equal,
    is_non_negative,
    is_static,
    multiply_all,
)
from mgekit.frontends.onnx.onnx_values import (
    OnnxValue,
    get_dtype_name,
    require_supported_rank,
    wrap_constant,
    wrap_var,
)
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import MAX_RANK, Symbol, check_axis, require
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core import shape as s
from mgekit.operators.core.ranges import arange

_MAX_CONSTANT_ELEMENTS = 4096


def reshape_value(x: OnnxValue, dims: Sequence[DimValue]) -> OnnxValue:
    """Reshape a value of any rank. One dimension may be -1."""
    if x.array is not None and is_static(dims):
        return wrap_constant(x.array.reshape(dims), name=x.name)
    if len(dims) <= MAX_RANK:
        return x.wrap_result(s.reshape(x.elements, dims), len(dims))
    rest = multiply_all(dim for dim in dims if not is_equal(dim, -1))
    dims = [multiply_all(x.dim_values) // rest if is_equal(dim, -1) else dim for dim in dims]
    return OnnxValue(s.reshape(x.elements, [multiply_all(dims)]), x.dtype, len(dims), shape=dims)


def transpose_value(x: OnnxValue, order: Sequence[int]) -> OnnxValue:
    """Transpose a value of any rank."""
    require(
        sorted(order) == list(range(x.rank)),
        f"perm must be a permutation of {x.rank} axes, got {list(order)}",
    )
    if x.array is not None:
        return wrap_constant(x.array.transpose(order), name=x.name)
    if x.shape is None:
        return x.wrap_result(s.transpose(x.stored, order)) if x.rank else x
    # Move each run of consecutive axes to its position, with one rank-4 transpose per run.
    y, dims, current = x.elements, x.dim_values, list(range(x.rank))
    for position in range(x.rank):
        start = end = current.index(order[position])
        while end < x.rank and current[end] == order[position + end - start]:
            end += 1
        if start > position:
            runs = [current[:position], current[position:start], current[start:end], current[end:]]
            y = s.swapaxes(s.reshape(y, [multiply_all(dims[i] for i in run) for run in runs]), 1, 2)
            current = runs[0] + runs[2] + runs[1] + runs[3]
    return replace(x, data=y, shape=[dims[i] for i in order])


@register_converter("Constant")
def convert_constant(node: NodeContext, **attributes: Any) -> OnnxValue:
    ((attribute_name, value),) = attributes.items()
    require_supported("string" not in attribute_name, "MegEngine has no dtype string")
    return wrap_constant(
        value,
        "int64" if "int" in attribute_name else "float32" if "float" in attribute_name else None,
    )


def _wrap_shape(dims: list[DimValue], rank: int = 1) -> OnnxValue:
    if is_static(dims):
        return wrap_constant(dims if rank else dims[0], "int64")
    return wrap_var(s.as_shape_var(dims), "int64", rank)


@register_converter("Shape")
def convert_shape(
    node: NodeContext, x: OnnxValue, *, start: int = 0, end: int | None = None
) -> OnnxValue:
    return _wrap_shape(node.read_shape(x)[start:end])


@register_converter("Size")
def convert_size(node: NodeContext, x: OnnxValue) -> OnnxValue:
    return _wrap_shape([multiply_all(node.read_shape(x))], rank=0)


@register_converter("Reshape")
def convert_reshape(
    node: NodeContext, x: OnnxValue, shape: OnnxValue, *, allowzero: int = 0
) -> OnnxValue:
    old, dims = x.dim_values, shape.get_entries()
    proven = [True] * len(dims) if is_static(dims) else infer_non_negative(shape.var)
    unproven_axes = [i for i, dim in enumerate(dims) if isinstance(dim, Var) and not proven[i]]
    if not allowzero:
        for i, dim in enumerate(dims):
            if is_equal(dim, 0):
                dims[i] = old[i]
            elif i in unproven_axes and i < len(old):
                dims[i] = dim + a.elemwise("EQ", dim, 0) * old[i]
    if unproven_axes and not any(is_equal(dim, -1) for dim in dims):
        # Which dimension is -1, if any, is known only at run time.
        inferred_dim = multiply_all(old) // compute_max(abs(multiply_all(dims)), 1)
        for i in unproven_axes:
            dims[i] = dims[i] + a.elemwise("LT", dims[i], 0) * (inferred_dim + 1)
    return reshape_value(x, dims)


@register_converter("Flatten")
def convert_flatten(node: NodeContext, x: OnnxValue, *, axis: int = 1) -> OnnxValue:
    require(-x.rank <= axis <= x.rank, f"axis must be from {-x.rank} to {x.rank}, got {axis}")
    return reshape_value(x, [multiply_all(x.dim_values[:axis]), multiply_all(x.dim_values[axis:])])


def squeeze_value(x: OnnxValue, axes: Sequence[int]) -> OnnxValue:
    axes = sorted({check_axis(i, x.rank) for i in axes})
    if x.array is not None or x.rank > MAX_RANK:
        require(
            all(x.dims[i] == 1 or isinstance(x.dims[i], Symbol) for i in axes),
            f"the dimensions at axes {axes} must be 1, got shape {x.dims}",
        )
        return reshape_value(x, [dim for i, dim in enumerate(x.dim_values) if i not in axes])
    return x.wrap_result(s.squeeze(x.stored, axes), x.rank - len(axes))


def unsqueeze_value(x: OnnxValue, axes: Sequence[int]) -> OnnxValue:
    rank = x.rank + len(axes)
    axes = sorted(check_axis(i, rank) for i in axes)
    if x.array is not None or rank > MAX_RANK:
        dims = iter(x.dim_values)
        require(len(set(axes)) == len(axes), f"axes must be unique, got {axes}")
        return reshape_value(x, [1 if i in axes else next(dims) for i in range(rank)])
    return x.wrap_result(s.expand_dims(x.stored, axes if x.rank else axes[1:]), rank)


@register_converter("Squeeze")
def convert_squeeze(
    node: NodeContext, x: OnnxValue, axes_input: OnnxValue | None = None, *, axes: Any = None
) -> OnnxValue:
    axes = axes if axes_input is None else axes_input.require_ints("axes")
    if axes is None:
        require_supported(
            is_static(x.dim_values), f"without axes, the input shape must be static, got {x.dims}"
        )
        axes = [i for i, dim in enumerate(node.read_shape(x)) if dim == 1]
    return squeeze_value(x, axes)


@register_converter("Unsqueeze")
def convert_unsqueeze(
    node: NodeContext, x: OnnxValue, axes_input: OnnxValue | None = None, *, axes: Any = None
) -> OnnxValue:
    return unsqueeze_value(x, axes if axes_input is None else axes_input.require_ints("axes"))


@register_converter("Transpose")
def convert_transpose(
    node: NodeContext, x: OnnxValue, *, perm: Sequence[int] | None = None
) -> OnnxValue:
    return transpose_value(x, range(x.rank)[::-1] if perm is None else perm)


@register_converter("Concat")
def convert_concat(node: NodeContext, *inputs: OnnxValue, axis: int) -> Var:
    axis = check_axis(axis, inputs[0].rank)
    parts = [x for x in inputs if x.dims[axis : axis + 1] != (0,)] or inputs[:1]
    return s.concat([x.stored for x in parts], axis)


@register_converter("Expand")
def convert_expand(node: NodeContext, x: OnnxValue, shape: OnnxValue) -> OnnxValue:
    target_dims = shape.get_entries()
    rank = max(x.rank, len(target_dims))
    dims = []
    for old, new in zip(
        [1] * (rank - x.rank) + x.dim_values, [1] * (rank - len(target_dims)) + target_dims
    ):
        if is_equal(old, 1) or get_symbolic_dim(old) == get_symbolic_dim(new):
            dims.append(new)
        elif is_equal(new, 1) or (isinstance(old, int) and isinstance(new, Var)):
            dims.append(old)
        else:  # unlike in MegEngine, the target dimension may be the one that broadcasts
            dims.append(new + a.elemwise("EQ", new, 1) * (old - 1) if isinstance(new, Var) else new)
    return _broadcast_value(x, dims)


def _broadcast_value(x: OnnxValue, dims: list[DimValue]) -> OnnxValue:
    require_supported_rank(len(dims))
    if (
        x.array is not None
        and is_static(dims)
        and 0 <= multiply_all(dims) <= _MAX_CONSTANT_ELEMENTS
    ):
        return wrap_constant(np.broadcast_to(x.array, dims).copy())
    return x.wrap_result(s.broadcast_to(x.stored, dims), len(dims))


@register_converter("ConstantOfShape")
def convert_constant_of_shape(
    node: NodeContext, shape: OnnxValue, *, value: Any = None
) -> OnnxValue:
    element = wrap_constant(0, "float32") if value is None else wrap_constant(value.reshape(()))
    return _broadcast_value(element, shape.get_entries())


@register_converter("Tile")
def convert_tile(node: NodeContext, x: OnnxValue, repeats: OnnxValue) -> OnnxValue:
    counts = repeats.get_entries()
    require(len(counts) == x.rank, f"repeats must have {x.rank} entries, got {len(counts)}")
    for axis, count in enumerate(counts):
        if not is_equal(count, 1):
            dims = x.dim_values
            before, rest = multiply_all(dims[:axis]), multiply_all(dims[axis:])
            copies = s.broadcast_to(s.reshape(x.elements, [before, 1, rest]), [before, count, rest])
            dims[axis] = dims[axis] * count
            x = reshape_value(x.wrap_result(copies), dims)
    return x


@register_converter("DepthToSpace")
def convert_depth_to_space(
    node: NodeContext, x: OnnxValue, *, blocksize: int, mode: str = "DCR"
) -> OnnxValue:
    require_choice("mode", mode, "DCR", "CRD")
    (n, c, h, w), b = x.dim_values, blocksize
    c = c // (b * b)
    if mode == "DCR":
        blocks = transpose_value(reshape_value(x, [n, b, b, c, h, w]), [0, 3, 4, 1, 5, 2])
    else:
        blocks = transpose_value(reshape_value(x, [n, c, b, b, h, w]), [0, 1, 4, 2, 5, 3])
    return reshape_value(blocks, [n, c, h * b, w * b])


@register_converter("SpaceToDepth")
def convert_space_to_depth(
    node: NodeContext, x: OnnxValue, *, blocksize: int, mode: str = "DCR"
) -> OnnxValue:
    require_choice("mode", mode, "DCR", "CRD")
    (n, c, h, w), b = x.dim_values, blocksize
    h, w = h // b, w // b
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    return reshape_value(
        transpose_value(reshape_value(x, [n, c, h, b, w, b]), order), [n, c * (b * b), h, w]
    )


@register_converter("Range")
def convert_range(
    node: NodeContext, start: OnnxValue, limit: OnnxValue, delta: OnnxValue, *, stash_type: int = 1
) -> OnnxValue:
    if start.is_float:
        count = compute_max(a.ceil((limit.var - start.var) / delta.var).astype("int32"), 0)
        return start.wrap_result(arange(count).astype(FLOAT32) * delta.var + start.var)
    (first,), (last,), (step,) = (x.get_entries() for x in (start, limit, delta))
    span = last if is_equal(first, 0) else last - first
    if is_equal(step, 1) and isinstance(span, Var) and is_non_negative(span):
        # Reshaping to `span` preserves its symbol.
        return start.wrap_result(s.reshape(arange(span), [span]) + first)
    return start.wrap_result(arange(first, last, step))


@register_converter("EyeLike")
def convert_eye_like(
    node: NodeContext, x: OnnxValue, *, dtype: int | None = None, k: int = 0
) -> OnnxValue:
    rows, columns = node.read_shape(x)
    ones = a.elemwise("EQ", create_iota(rows, 0, 2) + k, create_iota(columns, 1, 2))
    return wrap_var(ones, x.dtype if dtype is None else get_dtype_name(dtype))


@register_converter("Trilu")
def convert_trilu(
    node: NodeContext, x: OnnxValue, k: OnnxValue | None = None, *, upper: int = 1
) -> Var:
    rows, columns = node.read_shape(x)[-2:]
    diagonals = create_iota(columns, 1, 2) - create_iota(rows, 0, 2)
    diagonal_offset = 0 if k is None else k.saturate_to_int32().var
    kept = (
        a.elemwise("LEQ", diagonal_offset, diagonals)
        if upper
        else a.elemwise("LEQ", diagonals, diagonal_offset)
    )
    return a.elemwise("SWITCH_GT0", kept.astype(x.numeric_var.dtype), x.numeric_var)


@register_converter("OneHot")
def convert_one_hot(
    node: NodeContext, indices: OnnxValue, depth: OnnxValue, values: OnnxValue, *, axis: int = -1
) -> OnnxValue:
    axis = check_axis(axis, indices.rank + 1)
    count = depth.var.astype("int32")
    index = unsqueeze_value(indices, [axis]).var.astype("int32")
    if node.opset >= 11:
        index = index + a.elemwise("LT", index, 0) * count
    is_hot = a.equal(index, create_iota(count, axis, indices.rank + 1))
    return values.wrap_result(a.where(is_hot, values.var[1:2], values.var[:1]))
