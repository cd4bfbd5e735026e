"""Transforms of Loop: dead code elimination and unrolling."""

import functools
import operator
from collections.abc import Container, Sequence

import numpy as np

from mgekit import limits
from mgekit.dtypes import BOOL, FLOAT32, INT32
from mgekit.errors import UnsupportedError
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import (
    rebuild_operator,
    rewrite,
    rewrite_outputs,
    sort_topologically,
    walk_operators,
)
from mgekit.operators.control.bodies import Body, get_body, is_repeatable
from mgekit.operators.control.loop import EPSILON, infer_trip_count, is_true
from mgekit.operators.control.passthrough import add_runtime_check, virtual_dep
from mgekit.operators.core import reduce
from mgekit.operators.core.arithmetic import equal
from mgekit.operators.core.shape import concat, reshape, stack
from mgekit.operators.core.tensors import constant


def prune_loops(outputs: Sequence[Var]) -> list[Var]:
    """Remove the unused outputs, states and inputs of each loop."""
    live: set[Var] = set(outputs)
    pruned_bodies: dict[Operator, tuple[Body, list[int]]] = {}
    for op in reversed(sort_topologically(outputs)):
        if not live.isdisjoint(op.outputs):
            if op.type == "Loop" and (result := _prune_loop_body(op, live)):
                pruned_bodies[op] = result
            live.update(
                [op.inputs[i] for i in pruned_bodies[op][1]] if op in pruned_bodies else op.inputs
            )

    def copy_operator(op: Operator, inputs: Sequence[Var]) -> dict[Var, Var]:
        if op not in pruned_bodies:
            return {} if live.isdisjoint(op.outputs) else rebuild_operator(op, inputs)
        body, positions = pruned_bodies[op]
        kept = [*(var for var in op.outputs[:-1] if var in live), op.outputs[-1]]
        new = op.copy([inputs[i] for i in positions], data=body, names=[var.name for var in kept])
        return dict(zip(kept, new.outputs))

    mapping = rewrite(outputs, copy=copy_operator)
    return [mapping[var] for var in outputs]


def _prune_loop_body(op: Operator, live: Container[Var]) -> tuple[Body, list[int]] | None:
    """A smaller body and the indices of the inputs that it uses, or None if nothing is unused."""
    body = get_body(op)
    output_indices = [i for i, var in enumerate(op.outputs[:-1]) if var in live]
    roots = [*(body.recorded[i] for i in output_indices), body.condition]
    next_value = {body.inputs[i]: value for i, value in zip(body.states, body.next_values)}
    needed: set[Var] = set()
    stack = list(roots)
    while stack:
        var = stack.pop()
        if var not in needed:
            needed.add(var)
            stack += [next_value[var]] if var in next_value else var.owner.inputs
    states = [var for var in next_value if var in needed]
    outputs = prune_loops([next_value[var] for var in states] + roots)
    used = {*states, *(inner.output for inner in sort_topologically(outputs))}
    kept = {inner: position for position, inner in enumerate(body.inputs) if inner in used}
    if tuple(outputs) == body.outputs and len(kept) == len(op.inputs):
        return None
    positions = tuple(i for i, inner in enumerate(kept) if inner in next_value)
    modes = tuple(body.modes[i] for i in output_indices)
    return Body(tuple(kept), tuple(outputs), body.counter, positions, modes), list(kept.values())


def unroll_loops(outputs: Sequence[Var]) -> list[Var]:
    """Unroll each loop. Raises `UnsupportedError` if one cannot be unrolled."""
    operator_count = 0

    def visit_operator(op: Operator) -> list[Var] | None:
        nonlocal operator_count
        if op.type != "Loop":
            return None
        iterations = _expand_iterations(op, limits.OPERATORS.value - operator_count)
        operator_count += len(iterations) * len(get_body(op).operators)
        return _collect_outputs(op, iterations)

    return rewrite_outputs(prune_loops(outputs), visit=visit_operator)


def _expand_iterations(op: Operator, operator_budget: int) -> list[dict[Var, Var]]:
    """For each iteration, the map from the body's variables to their copies."""
    body = get_body(op)
    for inner in walk_operators(body.operators):
        if not is_repeatable(inner):
            raise UnsupportedError(f"cannot unroll {op!r}: {inner!r} cannot be duplicated")
    max_iterations, iteration_count = operator_budget // len(body.operators), infer_trip_count(body)
    current, iterations = list(op.inputs), list[dict[Var, Var]]()
    while max(iteration_count or 0, len(iterations) + 1) <= max_iterations:
        entries = {
            **dict(zip(body.inputs, current)),
            body.counter: constant(len(iterations), INT32),
        }
        iterations.append(mapping := rewrite(body.outputs, entries))
        condition = mapping[body.condition].value
        if condition is None:
            raise UnsupportedError(f"cannot unroll {op!r}: its trip count depends on data")
        if not is_true(condition):
            return iterations
        for position, value in zip(body.states, body.next_values):
            current[position] = mapping[value]
    raise limits.OPERATORS.create_limit_error()


def _collect_outputs(op: Operator, iterations: list[dict[Var, Var]]) -> list[Var]:
    body = get_body(op)
    results = []
    for var, mode in zip((*body.recorded, body.counter), (*body.modes, "last")):
        values = [mapping[var] for mapping in iterations]
        if mode == "last":
            results.append(values[-1])
        else:
            results.append(
                stack(values) if mode == "all" else functools.reduce(operator.add, values)
            )
    effects = [inner.output for inner in body.operators if inner.rules.is_host_operator(inner)]
    dependencies = [mapping[var] for mapping in iterations for var in effects]
    conditions = [mapping[body.condition] for mapping in iterations]
    if any(source.rules.is_input for source in sort_topologically(conditions)):
        dependencies.append(_assert_trip_count(conditions))
    return [virtual_dep(var, dependencies) for var in results]


def _assert_trip_count(conditions: list[Var]) -> Var:
    """Assert the trip count at run time, since it was derived from the example input shapes."""
    is_continuing = abs(concat([reshape(var, [1]).astype(FLOAT32) for var in conditions])) > EPSILON
    expected = np.arange(len(conditions)) < len(conditions) - 1
    is_equal = reduce.min(equal(is_continuing.astype(FLOAT32), expected).astype(FLOAT32))
    message = (
        f"the loop was unrolled for {len(conditions)} iterations, but these input shapes require "
        "a different trip count"
    )
    return add_runtime_check(is_equal, is_equal.astype(BOOL), message)
