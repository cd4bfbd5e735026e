"""If, Loop and Scan. Static control flow is resolved here, since MegEngine cannot load a Loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mgekit.dtypes import INT32
from mgekit.errors import GraphError, UnsupportedError
from mgekit.frontends.onnx.converter_registry import (
    NodeContext,
    SubgraphAttribute,
    register_converter,
    require_supported,
)
from mgekit.frontends.onnx.converters.indexing_ops import select_index
from mgekit.frontends.onnx.converters.shape_ops import (
    reshape_value,
    transpose_value,
    unsqueeze_value,
)
from mgekit.frontends.onnx.dim_arithmetic import DimValue, get_symbolic_dim, multiply_all
from mgekit.frontends.onnx.onnx_values import INT32_MAX, OnnxValue, wrap_constant, wrap_var
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import check_axis, require, unify_shapes
from mgekit.operators.control.loop import loop
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core.shape import concat, reshape
from mgekit.operators.indexing.slicing import flip

#: A loop of up to this many iterations is unrolled.
MAX_UNROLLED_ITERATIONS = 1024

#: Maps (counter, states) to the loop condition, the next states and the scan outputs.
type LoopIteration = Callable[[OnnxValue, list[Any]], tuple[OnnxValue, list[Any], list[OnnxValue]]]
_TRUE = wrap_constant(True)


@register_converter("If")
def convert_if(
    node: NodeContext,
    condition: OnnxValue,
    *,
    then_branch: SubgraphAttribute,
    else_branch: SubgraphAttribute,
) -> list[Any]:
    if condition.array is not None:
        return then_branch() if condition.array.item() else else_branch()
    condition_var = reshape(condition.var, [1])
    return [
        _select_branch(condition_var, x, y)
        for x, y in zip(then_branch(), else_branch(), strict=True)
    ]


def _select_branch(condition_var: Var, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    """Select `x` or `y` by `condition_var`. Both branches are computed."""
    require_supported(
        isinstance(x, OnnxValue) and isinstance(y, OnnxValue),
        "both branches must return tensors, got a sequence or an empty optional",
    )
    require_supported(
        x.rank == y.rank,
        f"the branches of a run-time condition must have equal ranks, got {x.rank} and {y.rank}",
    )
    if x.dims == y.dims:
        return x.wrap_result(a.where(condition_var, x.var, y.var), x.rank)
    shape = [
        m if get_symbolic_dim(m) == get_symbolic_dim(n) else a.where(condition_var, m, n)
        for m, n in zip(x.dim_values, y.dim_values)
    ]
    both = concat([reshape(v.stored, [multiply_all(v.dim_values)]) for v in (x, y)])
    start = a.where(condition_var, 0, multiply_all(x.dim_values))
    return x.wrap_result(reshape(both[start : start + multiply_all(shape)], shape))


def _convert_iterations(
    run_iteration: LoopIteration, count: DimValue | None, condition: OnnxValue, states: list[Any]
) -> list[Any]:
    """Return the final states, then the scan outputs. The loop may run zero iterations."""
    return _unroll_loop(run_iteration, count, condition, states) or _build_loop(
        run_iteration, count, condition, states
    )


def _unroll_loop(
    run_iteration: LoopIteration, count: DimValue | None, condition: OnnxValue, states: list[Any]
) -> list[Any] | None:
    if isinstance(count, Var) or (
        count is not None and MAX_UNROLLED_ITERATIONS < count < INT32_MAX
    ):
        return None
    scan_outputs: list[list[OnnxValue]] = []
    while condition.array is not None and len(scan_outputs) <= MAX_UNROLLED_ITERATIONS:
        if not condition.array.item() or (count is not None and len(scan_outputs) >= count):
            break
        condition, states, scan_output = run_iteration(
            wrap_constant(len(scan_outputs), "int64"), states
        )
        scan_outputs.append(scan_output)
    if not scan_outputs or (
        len(scan_outputs) != count and (condition.array is None or condition.array.item())
    ):
        return None
    return states + [stack_values(column, 0) for column in zip(*scan_outputs)]


def stack_values(values: Sequence[OnnxValue], axis: int) -> OnnxValue:
    return values[0].wrap_result(concat([unsqueeze_value(x, [axis]).stored for x in values], axis))


def _build_loop(
    run_iteration: LoopIteration, count: DimValue | None, condition: OnnxValue, states: list[Any]
) -> list[OnnxValue]:
    tensors = all(isinstance(x, OnnxValue) for x in states)
    require_supported(tensors, "a loop-carried sequence requires a static trip count")
    is_entered = (
        reshape(condition.var, [1])
        if count is None
        else reshape(condition.var, [1]) & a.less(0, count)
    )
    results: list[OnnxValue] = []

    def build_body(builder: Any) -> None:
        builder.add_input(is_entered)
        carried = [x.wrap_result(builder.add_input(x.stored, True), x.rank) for x in states]
        next_condition, updated, scan_output = run_iteration(
            wrap_var(builder.counter, "int64", 0), carried
        )
        for old, new in zip(carried, updated, strict=True):
            try:
                unify_shapes(old.dims, new.dims)
            except GraphError:
                raise UnsupportedError(
                    f"a loop-carried value must keep its shape {old.dims}, got {new.dims}"
                ) from None
            builder.assign(old.stored, new.stored)
            builder.add_output(new.stored, "last")
        for value in scan_output:
            builder.add_output(value.stored, "all")
        conditions = [] if count is None else [builder.counter + 1 < count]
        conditions += [
            reshape(x, [1])
            for x in (next_condition.var, is_entered)
            if x.value is None or not x.value
        ]
        builder.set_condition(functools.reduce(a.logical_and, conditions) if conditions else True)
        results.extend([*updated, *scan_output])

    outputs = loop(build_body)
    # MegEngine's loop runs at least once, so its results are discarded for a trip count of 0.
    is_always_entered = is_entered.value is not None and is_entered.value.all()
    finals = [x.wrap_result(y, x.rank) for x, y in zip(states, outputs)]
    finals = (
        finals
        if is_always_entered
        else [_select_branch(is_entered, *pair) for pair in zip(finals, states)]
    )
    for x, y in list(zip(results, outputs))[len(states) :]:
        y = y if is_always_entered else y[: is_entered.astype(INT32) * INT32_MAX]
        finals.append(x.wrap_result(y if x.rank else y[:, 0]))
    return finals


@register_converter("Loop")
def convert_loop(
    node: NodeContext,
    count: OnnxValue | None = None,
    condition: OnnxValue | None = None,
    *states: Any,
    body: SubgraphAttribute,
) -> list[Any]:
    require_supported(count or condition, "input 'M' or input 'cond' is required, got neither")

    def run_iteration(
        counter: OnnxValue, current: list[Any]
    ) -> tuple[OnnxValue, list[Any], list[OnnxValue]]:
        next_condition, *results = body(counter, _TRUE, *current)
        return next_condition, results[: len(states)], results[len(states) :]

    limit = (
        None if count is None else reshape_value(count.saturate_to_int32(), [1]).get_entries()[0]
    )
    return _convert_iterations(run_iteration, limit, condition or _TRUE, list(states))


def build_scan(
    function: Callable[..., list[OnnxValue]],
    states: list[OnnxValue],
    sequences: list[OnnxValue],
    length: DimValue,
) -> list[OnnxValue]:
    """Apply `function(*states, *elements)` along the first axis of `sequences`."""

    def run_iteration(
        counter: OnnxValue, current: list[Any]
    ) -> tuple[OnnxValue, list[Any], list[OnnxValue]]:
        results = function(*current, *(select_index(x, 0, counter) for x in sequences))
        return _TRUE, results[: len(states)], results[len(states) :]

    return _convert_iterations(run_iteration, length, _TRUE, states)


@register_converter("Scan")
def convert_scan(
    node: NodeContext,
    *inputs: OnnxValue,
    body: SubgraphAttribute,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[OnnxValue]:
    require_supported(node.opset >= 9, f"opset must be at least 9, got {node.opset}")
    require(
        0 < num_scan_inputs <= len(inputs),
        f"num_scan_inputs must be from 1 to {len(inputs)}, got {num_scan_inputs}",
    )
    states, sequences = list(inputs[:-num_scan_inputs]), list(inputs[-num_scan_inputs:])
    for i, x in enumerate(sequences):
        axis = check_axis(scan_input_axes[i], x.rank) if scan_input_axes else 0
        x = transpose_value(x, [axis, *(j for j in range(x.rank) if j != axis)])
        backwards = scan_input_directions and scan_input_directions[i]
        sequences[i] = x.wrap_result(flip(x.stored, 0)) if backwards else x
    results = build_scan(body, states, sequences, node.read_shape(sequences[0])[0])
    for i, y in enumerate(results[len(states) :]):
        y = (
            y.wrap_result(flip(y.stored, 0))
            if scan_output_directions and scan_output_directions[i]
            else y
        )
        axis = check_axis(scan_output_axes[i], y.rank) if scan_output_axes else 0
        results[len(states) + i] = transpose_value(
            y, [*range(1, axis + 1), 0, *range(axis + 1, y.rank)]
        )
    return results
