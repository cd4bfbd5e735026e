"""Reverse-mode differentiation. It builds a graph, so a gradient is an ordinary `Var`."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from mgekit import limits
from mgekit.errors import GraphError, UnsupportedError
from mgekit.graph.nodes import Operator, Var, serials
from mgekit.graph.registry import as_list
from mgekit.graph.rewrite import (
    decompose_operator,
    rewrite,
    rewrite_outputs,
    sort_topologically,
    walk_operators,
)
from mgekit.graph.validation import call_rule
from mgekit.operators.control.bodies import get_body, is_repeatable, rewrite_bodies
from mgekit.operators.control.loop import LoopBuilder, loop
from mgekit.operators.control.passthrough import create_undefined_gradient, identity
from mgekit.operators.core.arithmetic import maximum, where
from mgekit.operators.core.shape import ones_like, zeros_like
from mgekit.operators.indexing.slicing import IndexItem, apply_index_operator

#: These forward their first input, and their effects must not happen again in a gradient.
_SKIPPED_IN_REPLAY = ("AssertEqual", "CallbackInjector", "Sleep", "VirtualDep")


@dataclasses.dataclass(eq=False, slots=True)
class CustomGradient:
    """Takes the place of an operator in `propagate_gradients`."""

    inputs: Sequence[Var]
    outputs: Sequence[Var]
    #: Maps the gradients of the outputs to those of the inputs. None stands for zero.
    function: Callable[[list[Var | None]], Sequence[Var | None]]
    #: Its position among the operators.
    serial: int
    #: Whether `function` has a side effect, and must be called even if no output has a gradient.
    is_required: bool = False


def grad(y: Var, xs: Sequence[Var]) -> list[Var]:
    """The gradient of the sum of `y` with respect to each of `xs`; zeros where unrelated.

    A gradient that is undefined raises `GraphError` only when a model that needs it is used.
    """
    if not isinstance(xs, list | tuple) or not all(isinstance(var, Var) for var in (y, *xs)):
        raise GraphError(
            f"grad requires y to be a Var and xs a list of Vars, got y={y!r:.80} and xs={xs!r:.80}"
        )
    for var in (y, *xs):
        if not var.dtype.is_float:
            raise GraphError(f"grad requires floating-point variables, got {var!r}")
    gradients = backward({y: ones_like(y)}, xs)
    return [zeros_like(x) if dx is None else dx for x, dx in zip(xs, gradients)]


def expand_virtual_gradients(outputs: Iterable[Var], stop: Iterable[Var] = ()) -> dict[Var, Var]:
    """A `rewrite` that expands each VirtualGrad, except in bodies and upstream of `stop`."""

    first_serial = next(serials)

    def visit(op: Operator) -> list[Var] | None:
        if op.type != "VirtualGrad":
            return None
        # Each one in a chain can double the graph.
        limits.OPERATORS.check(next(serials) - first_serial)
        return grad(op.inputs[0], op.inputs[1:])

    return rewrite(outputs, {var: var for var in stop}, visit)


def backward(seeds: Mapping[Var, Var], xs: Sequence[Var], closed: bool = False) -> list[Var | None]:
    """Backpropagate `seeds` to `xs`. With `closed`, ignore the graph upstream of `xs`."""
    return _backpropagate(list(seeds.items()), xs, set(xs) if closed else set())


def _backpropagate(
    seeds: list[tuple[Var, Var]], xs: Sequence[Var], stop: set[Var]
) -> list[Var | None]:
    operators = sort_topologically([y for y, _ in seeds], stop)
    if any(op.type == "VirtualGrad" for op in operators):
        mapping = expand_virtual_gradients([y for y, _ in seeds], stop)
        seeds = [(mapping[y], dy) for y, dy in seeds]
        return _backpropagate(seeds, [mapping.get(x, x) for x in xs], stop)
    return propagate_gradients(operators, seeds, xs, {})


def propagate_gradients(
    nodes: Sequence[Operator | CustomGradient],
    seeds: Sequence[tuple[Var, Var]],
    xs: Sequence[Var],
    contributions: dict[Var, list[Var]],
) -> list[Var | None]:
    """Backpropagate `seeds` to `xs` through `nodes`, which are in topological order.

    `contributions` starts empty, and then contains the terms of each gradient that is still needed.
    """
    targets, reached = set(xs), set(xs)
    required = {node for node in nodes if isinstance(node, CustomGradient) and node.is_required}
    for node in nodes:
        if node in required or not reached.isdisjoint(node.inputs):
            reached.update(var for var in node.outputs if var.dtype.is_float)
    for y, dy in seeds:
        if y in reached:
            contributions.setdefault(y, []).append(dy)

    def accumulate_gradient(var: Var) -> Var | None:
        if var not in contributions:
            return None
        total = functools.reduce(operator.add, contributions.pop(var))
        if var in targets:
            contributions[var] = [total]
        return total

    for node in reversed(nodes):
        has_gradient = any(var in contributions for var in node.outputs)
        if node in required or (has_gradient and not reached.isdisjoint(node.inputs)):
            dys = list(map(accumulate_gradient, node.outputs))
            if isinstance(node, CustomGradient):
                gradients = node.function(dys)
            else:
                gradients = _compute_input_gradients(node, dys, reached)
            for var, dx in zip(node.inputs, gradients):
                if dx is not None and var in reached:
                    contributions.setdefault(var, []).append(dx)
    return [accumulate_gradient(x) for x in xs]


def _compute_input_gradients(
    op: Operator, dys: list[Var | None], required_vars: Container[Var]
) -> Sequence[Var | None]:
    reason = ""
    try:
        if op.type == "Loop":
            return _LoopGradient(op, dys, required_vars).compute_gradients()
        if op.type == "SetGrad":  # unguarded, so that exceptions from the user's function propagate
            return as_list(op.rules.gradient(op, *dys))
        result = call_rule(op.rules.gradient, op, *dys)
        if result is not NotImplemented:
            return as_list(result)
        if (outputs := decompose_operator(op)) is not None:
            seeds = [(y, dy) for y, dy in zip(outputs, dys) if dy is not None]
            xs = [var for var in dict.fromkeys(op.inputs) if var in required_vars]
            gradients = dict(zip(xs, _backpropagate(seeds, xs, set(op.inputs))))
            # An input that is listed twice gets its whole gradient once.
            return [gradients.pop(var, None) for var in op.inputs]
    except UnsupportedError as error:
        reason = str(error)
    return [
        create_undefined_gradient(op, index, reason) if var in required_vars else None
        for index, var in enumerate(op.inputs)
    ]


class _LoopGradient:
    """Runs the loop again to record its states, and then replays the iterations in reverse.

    The final iteration is peeled from the reverse loop. Only it feeds the "last" outputs, and its
    next states are unused. Seeding those with zeros instead would turn an irrelevant infinite
    derivative into NaN.
    """

    def __init__(self, op: Operator, dys: list[Var | None], required_vars: Container[Var]) -> None:
        # Each level of nesting about quadruples the graph.
        body = get_body(op)
        limits.OPERATORS.check(len(list(walk_operators([op]))) * 4**body.depth)
        body = dataclasses.replace(
            body, outputs=tuple(_remove_side_effects(body.outputs)), aliases={}
        )
        self._inputs, self._body = op.inputs, body
        self._recorded = [row for row in zip(body.recorded, body.modes, dys) if row[2] is not None]
        self._states = [i for i in body.states if op.inputs[i].dtype.is_float]
        self._invariant_inputs = [
            i for i, x in enumerate(op.inputs) if x in required_vars and i not in body.states
        ]
        outputs = (*body.next_values, *(body.inputs[i] for i in body.states), body.condition)
        taping = dataclasses.replace(body, outputs=outputs, modes=("all",) * len(body.states))
        *tapes, self._last = Operator("Loop", op.inputs, data=taping).outputs
        self._tapes = dict(zip(body.states, tapes))

    def compute_gradients(self) -> list[Var | None]:
        final = self._differentiate_iteration(self._last, None)
        starts = {i: final[i] if i in final else zeros_like(self._inputs[i]) for i in self._states}
        output_indices: dict[int, int] = {}
        # A loop runs at least once, so after a single iteration this one's results are not used.
        first = maximum(self._last - 1, 0)

        def build_reverse_body(builder: LoopBuilder) -> None:
            carried = {i: builder.add_input(dx, has_assign=True) for i, dx in starts.items()}
            step = self._differentiate_iteration(first - builder.counter, carried)
            for i, state in carried.items():
                builder.assign(state, step.setdefault(i, zeros_like(state)))
            for i, dx in step.items():
                output_indices[i] = builder.add_output(dx, "last" if i in carried else "sum")
            builder.add_output(builder.counter)  # there may be no other output
            builder.set_condition(builder.counter < first)

        earlier, repeated = loop(build_reverse_body), self._last > 0
        results = dict(final)
        for i, output_index in output_indices.items():
            if i in starts:
                results[i] = where(repeated, earlier[output_index], starts[i])
            else:
                part = where(repeated, earlier[output_index], 0.0)
                results[i] = final[i] + part if i in final else part
        return [results.get(i) for i in range(len(self._inputs))]

    def _differentiate_iteration(
        self, index: Var, carried: Mapping[int, Var] | None
    ) -> dict[int, Var]:
        """Return the input gradients of one iteration, given the gradients of its next states."""
        body = self._body
        leaves = [
            identity(_select_row(self._tapes[i], index) if i in self._tapes else x)
            for i, x in enumerate(self._inputs)
        ]
        seeds = [
            (y, _select_row(dy, index) if mode == "all" else dy)
            for y, mode, dy in self._recorded
            if dy is not None and (mode != "last" or carried is None)
        ]
        if carried is not None:
            seeds += [
                (y, carried[i]) for i, y in zip(body.states, body.next_values) if i in carried
            ]
        entries = {**dict(zip(body.inputs, leaves)), body.counter: index}
        mapping = rewrite([y for y, _ in seeds], entries)
        positions = self._states + self._invariant_inputs
        xs = [leaves[i] for i in positions]
        gradients = _backpropagate([(mapping[y], dy) for y, dy in seeds], xs, {*leaves, index})
        return {i: dx for i, dx in zip(positions, gradients) if dx is not None}


def _select_row(x: Var, index: Var) -> Var:
    return apply_index_operator("Subtensor", [x], [IndexItem(0, idx=index)])


def _remove_side_effects(outputs: Sequence[Var]) -> list[Var]:
    """Remove side effects. Raises `UnsupportedError` if a replay would compute other values."""
    results = rewrite_outputs(
        outputs, visit=lambda op: op.inputs[0] if op.type in _SKIPPED_IN_REPLAY else None
    )
    mapping = rewrite_bodies(results, lambda op: _remove_side_effects(op.data.outputs))
    results = [mapping[var] for var in results]
    for op in sort_topologically(results):
        if not is_repeatable(op):
            raise UnsupportedError(f"the loop body contains {op!r}, which cannot be replayed")
    return results
