"""Tensor creation and data-movement functions."""

import itertools
from collections.abc import Sequence
from typing import Any

from mgekit import ops
from mgekit.dtypes import BOOL, FLOAT32, INT32
from mgekit.graph.shapes import check_axis
from mgekit.megengine.argument_errors import ArgumentTypeError, ArgumentValueError, require
from mgekit.megengine.functional.complex_numbers import complex, imag, polar, real
from mgekit.megengine.functional.elemwise import ceil
from mgekit.megengine.functional.operator_helpers import accept_legacy_keywords
from mgekit.megengine.lazy.dtype_rules import to_dtype
from mgekit.megengine.lazy.operands import get_rank, is_scalar, promote_operands, to_dims, to_var
from mgekit.megengine.lazy.placement import find_devices
from mgekit.megengine.lazy.replay import cache_subgraph
from mgekit.megengine.lazy.symbolic_numbers import is_symbolic_number
from mgekit.megengine.tensor import Tensor, call_builder, move_to_device, to_axes, wrap_var
from mgekit.operators.core.shape import split_by_sizes

__all__ = [
    "arange", "broadcast_to", "complex", "concat", "cond_take", "copy", "cumsum", "diag",
    "expand_dims", "eye", "flatten", "full", "full_like", "gather", "imag", "linspace", "meshgrid",
    "ones", "ones_like", "polar", "real", "repeat", "reshape", "roll", "scatter", "split",
    "squeeze", "stack", "swapaxes", "tile", "transpose", "where", "zeros", "zeros_like",
]  # fmt: skip


@accept_legacy_keywords(end="stop")
def arange(
    start: Any = 0, stop: Any = None, step: Any = 1, *, dtype: Any = "float32", device: Any = None
) -> Tensor:
    start, stop = (0, start) if stop is None else (start, stop)
    return move_to_device(_create_range(start, stop, step, dtype), device)


@cache_subgraph
def _create_range(start: Any, stop: Any, step: Any, dtype: Any) -> Tensor:
    bounds = [to_var(x) for x in (start, stop, step)]
    if all(x.dtype.is_integer for x in bounds):  # so that inference can follow the length
        return wrap_var(ops.arange(bounds[0], bounds[1], bounds[2], INT32)).astype(dtype)
    start, stop, step = (wrap_var(x.astype(FLOAT32)) for x in bounds)
    count = ceil((stop - start) / step)
    return linspace(start, start + step * (count - 1), count, dtype=dtype)


def linspace(
    start: Any, stop: Any, num: Any, *, dtype: Any = "float32", device: Any = None
) -> Tensor:
    return move_to_device(_create_points(start, stop, num, dtype), device)


@cache_subgraph
def _create_points(start: Any, stop: Any, num: Any, dtype: Any) -> Tensor:
    points = ops.linspace(to_var(start, FLOAT32), to_var(stop, FLOAT32), to_dims(num)[0])
    return wrap_var(points).astype(dtype)


def eye(N: Any, M: Any = None, *, dtype: Any = "float32", device: Any = None) -> Tensor:
    rows, columns, *_ = [*to_dims(N), *to_dims(M)]
    return move_to_device(wrap_var(ops.eye(rows, columns, dtype=to_dtype(dtype))), device)


def diag(inp: Tensor, k: int = 0) -> Tensor:
    return wrap_var(ops.diag(to_var(inp), k))


def full(shape: Any, value: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    return move_to_device(_create_filled_tensor(shape, value, dtype), device)


@cache_subgraph
def _create_filled_tensor(shape: Any, value: Any, dtype: Any) -> Tensor:
    return broadcast_to(wrap_var(to_var(value, dtype), is_scalar(value)), shape)


def ones(shape: Any, *, dtype: Any = "float32", device: Any = None) -> Tensor:
    return full(shape, 1.0, dtype=dtype, device=device)


def zeros(shape: Any, *, dtype: Any = "float32", device: Any = None) -> Tensor:
    return full(shape, 0.0, dtype=dtype, device=device)


@cache_subgraph
def full_like(inp: Tensor, value: Any) -> Tensor:
    x = to_var(inp)
    return wrap_var(ops.broadcast_to(to_var(value, x.dtype), ops.shape_of(x)))


def zeros_like(inp: Tensor) -> Tensor:
    return full_like(inp, 0)


def ones_like(inp: Tensor) -> Tensor:
    return full_like(inp, 1)


def broadcast_to(inp: Tensor, shape: Any) -> Tensor:
    dims = to_dims(shape)
    new_dims = dims[: len(dims) - get_rank(inp)]
    if any(x is None for x in new_dims) or any(isinstance(x, int) and x < 0 for x in dims):
        raise ArgumentValueError(
            f"shape must have no negative dimension, and None only for an axis of inp, got {dims}"
        )
    return Tensor(inp)._broadcast(shape)


def _require_one_device(inps: Sequence[Tensor]) -> None:
    devices = set(find_devices([x._var for x in inps if isinstance(x, Tensor)])) - {None}
    if len(devices) > 1:
        raise ArgumentValueError(
            f"device must be specified for inps on several devices, got {sorted(map(str, devices))}"
        )


def concat(inps: Sequence[Tensor], axis: int = 0, device: Any = None) -> Tensor:
    inps = list(inps)
    if device is None:
        _require_one_device(inps)
    return move_to_device(_concatenate_tensors(inps, axis), device)


@cache_subgraph
def _concatenate_tensors(inps: Sequence[Tensor], axis: int) -> Tensor:
    parts = [to_var(x) for x in inps]
    is_uniform = len({x.dtype for x in parts}) == 1  # promotion would dequantize the operands
    return wrap_var(ops.concat(parts if is_uniform else promote_operands(*parts), axis))


def stack(inps: Sequence[Tensor], axis: int = 0, device: Any = None) -> Tensor:
    if device is None:
        _require_one_device(inps)
    return move_to_device(_stack_tensors(inps, axis), device)


@cache_subgraph
def _stack_tensors(inps: Sequence[Tensor], axis: int) -> Tensor:
    if len(inps) == 1:
        return expand_dims(inps[0], axis)
    # As in MegEngine 1.13, several scalars count as vectors here.
    return _concatenate_tensors([wrap_var(ops.expand_dims(to_var(x), axis)) for x in inps], axis)


@cache_subgraph
def split(inp: Tensor, nsplits_or_sections: Any, axis: int = 0) -> list[Tensor]:
    x = to_var(inp)
    dim = x.dims[check_axis(axis, x.ndim)]
    if not get_rank(nsplits_or_sections):
        count = int(nsplits_or_sections)
        if count < 1 or (isinstance(dim, int) and count > dim):
            raise ArgumentValueError(f"nsplits_or_sections must be from 1 to {dim}, got {count}")
        return [wrap_var(part) for part in ops.split(x, count, axis)]
    indices = to_dims(nsplits_or_sections)
    known_edges = [edge for edge in (0, *indices, dim) if isinstance(edge, int)]
    if known_edges != sorted(known_edges):
        raise ArgumentValueError(f"nsplits_or_sections must ascend from 0 to {dim}, got {indices}")
    edges = [0, *indices, ops.shape_of(x, axis)]
    section_sizes = [end - start for start, end in itertools.pairwise(edges)]
    return [wrap_var(part) for part in split_by_sizes(x, section_sizes, axis)]


@cache_subgraph
def gather(inp: Tensor, axis: int, index: Tensor) -> Tensor:
    if to_var(index).ndim != to_var(inp).ndim:
        raise ArgumentValueError(f"index must have rank {get_rank(inp)}, got {get_rank(index)}")
    return wrap_var(ops.gather(to_var(inp), axis, to_var(index)))


def scatter(inp: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    """Changes `inp` in place, as in MegEngine."""
    inp._reset(call_builder(ops.scatter, inp, axis, index, source))
    return inp


@cache_subgraph
def where(mask: Tensor, x: Tensor, y: Tensor) -> Tensor:
    for name, operand in {"mask": mask, "x": x, "y": y}.items():
        if not (isinstance(operand, Tensor) or is_symbolic_number(operand)):
            raise ArgumentTypeError(f"{name} must be a Tensor, got {type(operand).__name__}")
    if (dtype := to_var(mask).dtype) != BOOL:
        raise ArgumentValueError(f"mask must have the dtype bool, got {dtype}")
    return wrap_var(ops.where(to_var(mask), *promote_operands(x, y)), is_scalar(mask, x, y))


def cond_take(mask: Tensor, x: Tensor) -> Any:
    return call_builder(ops.cond_take, mask, x)


def transpose(inp: Tensor, pattern: Any) -> Tensor:
    return inp.transpose(pattern)


def swapaxes(inp: Tensor, axis1: int, axis2: int) -> Tensor:
    return wrap_var(ops.swapaxes(to_var(inp), axis1, axis2))


def reshape(inp: Tensor, target_shape: Any) -> Tensor:
    return inp.reshape(target_shape)


def flatten(inp: Tensor, start_axis: int = 0, end_axis: int = -1) -> Tensor:
    return inp.flatten(start_axis, end_axis)


@cache_subgraph
def expand_dims(inp: Tensor, axis: Any) -> Tensor:
    axes = to_axes(axis)
    rank = get_rank(inp) + len(axes)
    indices = sorted(check_axis(i, rank) for i in axes)
    for i in range(1, len(indices)):  # as in MegEngine, a repeated axis adds adjacent axes
        indices[i] = max(indices[i], indices[i - 1] + 1)
    if is_scalar(inp):
        return wrap_var(ops.reshape(to_var(inp), [1] * rank))
    return wrap_var(ops.expand_dims(to_var(inp), indices))


def squeeze(inp: Tensor, axis: Any = None) -> Tensor:
    axes = (
        [i for i, dim in enumerate(inp._tuple_shape) if dim == 1] if axis is None else to_axes(axis)
    )
    return wrap_var(ops.squeeze(to_var(inp), axes), len(axes) >= get_rank(inp))


@cache_subgraph
def repeat(inp: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    return wrap_var(ops.repeat(to_var(inp), to_dims(repeats)[0], axis))


@cache_subgraph
def tile(inp: Tensor, reps: Any) -> Tensor:
    counts, rank = to_dims(reps), get_rank(inp)
    require(len(counts) >= rank, f"reps must have {rank} or more entries, got {len(counts)}")
    return wrap_var(ops.tile(to_var(inp), counts))


def copy(inp: Tensor, device: Any = None) -> Tensor:
    return move_to_device(wrap_var(to_var(inp)), device)


@cache_subgraph
def roll(inp: Tensor, shift: Any, axis: Any = None) -> Tensor:
    shifts = to_dims(shift)
    if axis is None:
        return wrap_var(ops.roll(to_var(inp), shifts[0]), is_scalar(inp))
    return wrap_var(ops.roll(to_var(inp), shifts, to_axes(axis)))


def cumsum(inp: Tensor, axis: int) -> Tensor:
    return wrap_var(ops.cumsum(to_var(inp), axis))


def meshgrid(*inputs: Tensor, indexing: str = "xy") -> list[Tensor]:
    require(indexing in ("xy", "ij"), f"indexing must be 'xy' or 'ij', got {indexing!r}")
    vectors = [to_var(x) for x in inputs]
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [ops.shape_of(vectors[i]) for i in axes]
    return [
        wrap_var(ops.broadcast_to(ops.expand_dims(x, [i for i in axes if i != own_axis]), shape))
        for x, own_axis in zip(vectors, axes)
    ]
