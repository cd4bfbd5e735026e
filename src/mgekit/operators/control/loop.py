"""Loop: a do-while loop over a `Body`. Its last output is the final counter."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mgekit import limits
from mgekit.dtypes import BOOL, FLOAT32, INT32, Array, DType
from mgekit.errors import GraphError, RunError
from mgekit.graph.interpreter import Context
from mgekit.graph.nodes import Operator, Var, apply, serials
from mgekit.graph.registry import register
from mgekit.graph.rewrite import rewrite, sort_topologically
from mgekit.graph.shapes import Shape, Symbol, is_static, multiply_dims, unify_dims, unify_shapes
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.control.bodies import (
    ENTRY_TYPES,
    Body,
    ControlFlow,
    create_body_input,
    create_escape_error,
    find_captured_vars,
    get_optional_dims,
)
from mgekit.operators.core.checks import check_same_dtype
from mgekit.operators.core.tensors import INPUT, WEIGHT_TYPES, VarLike, as_var

__all__ = ["loop"]

MODES = ("last", "all", "sum")
#: A float condition is true when its magnitude is above this.
EPSILON = float(np.float32(1e-5))
#: These operators belong to the outer graph even if they are created in a body.
_ALWAYS_OUTSIDE = {INPUT, *WEIGHT_TYPES} - {"ImmutableTensor"}


def loop(body: Callable[[LoopBuilder], object]) -> list[Var]:
    """The outputs that `body(loop)` records. It is called once, to describe one iteration.

    The condition is tested after each iteration, so `loop.counter < n` runs `n + 1` iterations.

    Args:
        body: Takes a `LoopBuilder`, and describes one iteration with it.
    """
    if not callable(body):
        raise GraphError(f"body must be a function that takes a LoopBuilder, got {body!r}")
    builder = LoopBuilder()
    try:
        body(builder)
    finally:
        builder._is_open = False
    return list(builder._build_operator().outputs[:-1])


class LoopBuilder:
    """The argument of `loop`'s body. An outer variable that it uses is a loop-invariant input."""

    def __init__(self) -> None:
        self._first_serial = next(serials)
        self._is_open = True
        #: The number of iterations that have finished, as int32 of shape (1,).
        self.counter = apply("CounterProvider", [])
        self._outer: dict[Var, Var] = {}  # by inner variable
        self._invariant_inputs: dict[Var, Var] = {}  # by outer variable
        self._next: dict[Var, Var | None] = {}
        self._recorded: list[tuple[Var, str]] = []
        self._condition: Var | None = None

    def add_input(self, x: VarLike, has_assign: bool = False) -> Var:
        """`x` inside the loop. With `has_assign`, a new state that starts as `x`."""
        x = self._convert_value(x)
        if not has_assign and x in self._invariant_inputs:
            return self._invariant_inputs[x]
        for op in sort_topologically([x], since=self._first_serial):
            if op.output in self._outer or op.output is self.counter:
                raise GraphError(f"add_input requires a variable from outside the loop, got {x!r}")
        inner = create_body_input(x, has_assign)
        self._outer[inner] = x
        if has_assign:
            self._next[inner] = None
        else:
            self._invariant_inputs[x] = inner
        return inner

    def assign(self, state: Var, value: VarLike) -> None:
        """Set a state's value for the next iteration. Its dtype and shape must not change."""
        is_state = isinstance(state, Var) and state in self._next
        if not is_state:
            raise GraphError(
                f"state must come from this loop's add_input(..., has_assign=True), got {state!r}"
            )
        if self._next[state] is not None:
            raise GraphError(f"the state {state!r} is assigned twice")
        value = self._convert_value(value, state.dtype)
        _check_assignment(state, value)
        self._next[state] = value

    def add_output(self, value: VarLike, mode: str = "last") -> int:
        """Record the "last" value, "all" on a new first axis, or their "sum". Returns its index."""
        value, name = self._convert_value(value), str(mode).lower()
        _check_output(value, name)
        self._recorded.append((value, name))
        return len(self._recorded) - 1

    def set_condition(self, value: VarLike) -> None:
        """Another iteration follows while this one-element value is true."""
        if self._condition is not None:
            raise GraphError(
                "set_condition may be called once, but the loop already has the condition "
                f"{self._condition!r}"
            )
        value = self._convert_value(value)
        _check_condition(value)
        self._condition = value

    def _convert_value(self, x: VarLike, dtype: DType | None = None) -> Var:
        if not self._is_open:
            raise GraphError(
                "the loop is finished: a LoopBuilder is valid only until its body returns"
            )
        return as_var(x, dtype)

    def _build_operator(self) -> Operator:
        if not self._recorded:
            raise GraphError("the loop has no output: call add_output")
        if self._condition is None:
            raise GraphError("the loop has no condition: call set_condition")
        roots = []
        for state, value in self._next.items():
            if value is None:
                raise GraphError(
                    f"the state with the initial value {self._outer[state]!r} is not assigned"
                )
            roots.append(value)
        roots += [*(value for value, _ in self._recorded), self._condition]
        outer = set(self._outer.values())

        def is_inside(var: Var) -> bool:
            is_new = var.owner.serial >= self._first_serial
            return is_new and var.owner.type not in _ALWAYS_OUTSIDE and var not in outer

        captures: dict[Var, Var] = {}
        for var in find_captured_vars(roots, is_inside):
            captures[var] = (
                self._invariant_inputs[var]
                if var in self._invariant_inputs
                else create_body_input(var)
            )
            self._outer[captures[var]] = var
        if not self._outer:
            raise GraphError("the loop has no input: call add_input")
        mapping = rewrite(roots, captures)
        body = Body(
            tuple(self._outer),
            tuple(mapping[var] for var in roots),
            self.counter,
            tuple(position for position, var in enumerate(self._outer) if var in self._next),
            tuple(mode for _, mode in self._recorded),
            {old: new for old, new in mapping.items() if old is not new and old not in captures},
        )
        for op in body.operators:
            is_own = op.output in self._outer or op.output is self.counter
            if op.type in ENTRY_TYPES and not is_own:
                raise create_escape_error(op.output)
        limits.NESTING.check(body.depth)
        return Operator("Loop", self._outer.values(), data=body)


def _check_assignment(state: Var, value: Var) -> None:
    check_same_dtype("a state and its next value", state, value)
    if state.shape is not None and value.shape is not None:
        unify_shapes(state.dims, value.dims, "the shapes of a state and its next value")


def _check_output(value: Var, mode: str) -> None:
    if mode not in MODES:
        raise GraphError(f"mode must be 'last', 'all' or 'sum', got {mode!r}")
    is_summable = value.dtype.is_plain and value.dtype != BOOL
    if not is_summable and mode == "sum":
        raise GraphError(
            f"an output in mode 'sum' must have a floating-point or integer dtype, got {value!r}"
        )


def _check_condition(value: Var) -> None:
    is_number = value.dtype.is_float or value.dtype.is_integer or value.dtype == BOOL
    if not is_number:
        raise GraphError(
            f"the condition must have a floating-point, integer or bool dtype, got {value!r}"
        )
    if value.shape is not None:
        unify_dims(
            multiply_dims(value.dims), 1, "the actual and required element counts of the condition"
        )


def is_true(condition: Array) -> bool:
    return abs(float(condition.item())) > EPSILON


def infer_trip_count(body: Body) -> int | None:
    """Return the iteration count if the condition is constant or like `counter < limit`."""
    condition = body.condition
    if condition.value is not None:
        return None if is_true(condition.value) else 1
    while condition.owner.type == "TypeCvt":  # every cast preserves 0 and 1
        condition = condition.owner.inputs[0]
    test = condition.owner
    if test.type != "Elemwise" or test.param.mode not in ("LT", "LEQ"):
        return None
    start, limit = (
        _get_counter_offset(test.inputs[0], body.counter),
        _get_scalar_constant(test.inputs[1]),
    )
    max_exact_integer = 2**31 - 1 if condition.dtype == INT32 else 2**24
    if start is None or limit is None or not max(abs(start), abs(limit)) < max_exact_integer:
        return None
    true_count = math.ceil(limit) if test.param.mode == "LT" else math.floor(limit) + 1
    return max(true_count - start, 0) + 1


def _get_counter_offset(var: Var, counter: Var) -> int | None:
    """Return the k for which `var` is `counter + k`, or None."""
    if var.owner.type == "TypeCvt" and var.dtype == FLOAT32:
        var = var.owner.inputs[0]
    op = var.owner
    if op.type == "Elemwise" and op.param.mode == "ADD" and counter in op.inputs:
        return _get_scalar_constant(op.inputs[op.inputs[0] is counter])
    return 0 if var is counter else None


def _get_scalar_constant(var: Var) -> Any:
    value = var.value
    return value.item() if value is not None and value.size == 1 else None


@register()
class Loop(ControlFlow):
    def dtypes(self, op: Operator[Body], *inputs: Var) -> list[DType]:
        body = self.bind(op)
        count = len(body.states) + len(body.modes) + 1
        if len(body.outputs) != count:
            raise GraphError(f"the body must have {count} outputs, got {len(body.outputs)}")
        for position, value in zip(body.states, body.next_values):
            _check_assignment(body.inputs[position], value)
        for value, mode in zip(body.recorded, body.modes):
            _check_output(value, mode)
        _check_condition(body.condition)
        return [*(value.dtype for value in body.recorded), INT32]

    def shapes(self, op: Operator[Body], *inputs: Var) -> list[Shape | None]:
        iteration_count = infer_trip_count(op.data) or Symbol()
        shapes = [
            (iteration_count, *value.dims)
            if mode == "all" and value.shape is not None
            else get_optional_dims(value)
            for value, mode in zip(op.data.recorded, op.data.modes)
        ]
        return [*shapes, (1,)]

    def values(self, op: Operator[Body], *inputs: Var) -> list[Array | None] | None:
        iteration_count = infer_trip_count(op.data)
        return (
            None
            if iteration_count is None
            else [*[None] * len(op.data.modes), np.array([iteration_count - 1])]
        )

    def run(self, op: Operator[Body], arrays: Sequence[Array], context: Context) -> list[Array]:
        body: Body = op.data
        step, current = self.get_runner(op, body.outputs, context), list(arrays)
        records: list[list[Array]] = [[] for _ in body.modes]
        for count in range(2**31):
            counter = np.array([count], np.int32)
            *results, condition = step([*current, counter])
            for position, value in zip(body.states, results):
                _check_unchanged(op, "a state", current[position], value)
                current[position] = value
            for record, mode, value in zip(records, body.modes, results[len(body.states) :]):
                if record and mode != "last":
                    _check_unchanged(op, f"an output in mode {mode!r}", record[-1], value)
                if record and mode != "all":
                    previous = record.pop()
                    with np.errstate(all="ignore"):
                        value = previous + value if mode == "sum" else value
                record.append(value)
            if condition.size != 1:
                raise RunError(
                    f"the condition of {op!r} must have one element, "
                    f"got the shape {condition.shape}"
                )
            if not is_true(condition):
                pairs = zip(records, body.modes)
                return [*(np.stack(x) if mode == "all" else x[0] for x, mode in pairs), counter]
        raise RunError(f"{op!r} overflowed its int32 counter after 2**31 iterations")

    def lower(self, op: Operator[Body], g: Emitter, *inputs: Value) -> list[Value]:
        body: Body = op.data
        iteration_count = infer_trip_count(body)
        requested_outputs = list(zip(body.recorded, body.modes))
        if iteration_count is None:
            requested_outputs.append((body.counter, "last"))
        # ONNX has only loop-carried and scan outputs, so "last" and "sum" are loop-carried too.
        carried = [(value, "last") for value in body.next_values]
        carried += [
            pair
            for pair in dict.fromkeys(requested_outputs)
            if pair[1] != "all" and pair not in carried
        ]
        stacked = [pair for pair in dict.fromkeys(requested_outputs) if pair[1] == "all"]
        initial_values = [inputs[position] for position in body.states]
        initial_values += [
            _lower_initial_zeros(g, var) for var, _ in carried[len(initial_values) :]
        ]
        dims = [body.inputs[position].dims for position in body.states]
        dims += [_replace_symbols(var.dims) for var, _ in carried[len(dims) :]]
        iteration, continue_condition = g.placeholder("int64", ()), g.placeholder(BOOL, ())
        carried_inputs = [
            g.placeholder(start.dtype, shape) for start, shape in zip(initial_values, dims)
        ]

        def build_body() -> list[Value]:
            values = dict(zip(body.inputs, inputs))
            values.update((body.inputs[i], value) for i, value in zip(body.states, carried_inputs))
            values[body.counter] = g.cast(g.op("Unsqueeze", iteration, [0]), INT32)
            g.emit(body.outputs, values)
            results = [
                continue_condition
                if iteration_count
                else _lower_condition(g, values[body.condition])
            ]
            for index, ((var, mode), old) in enumerate(zip(carried, carried_inputs)):
                new = values[var]
                if index < len(body.states) and var.dims != old.dims:
                    new = g.assert_all(new, _lower_shape_equality(g, old, new))
                elif mode == "sum" and not is_static(var.dims):
                    is_first = g.op("Equal", iteration, 0)
                    new = g.assert_all(new, _lower_shape_equality(g, old, new) | is_first)
                results.append(old + new if mode == "sum" else new)
            return results + [values[var] for var, _ in stacked]

        outputs = g.ops(
            "Loop",
            None if iteration_count is None else g.const(iteration_count, "int64"),
            g.const(True),
            *initial_values,
            results=[var.dtype.storage_name for var, _ in carried + stacked],
            body=g.subgraph([iteration, continue_condition, *carried_inputs], build_body),
        )
        output_values = dict(zip(carried + stacked, outputs))
        results = [output_values[pair] for pair in requested_outputs]
        return (
            results
            if iteration_count is None
            else [*results, g.const([iteration_count - 1], "int32")]
        )


def _check_unchanged(op: Operator, description: str, old: Array, new: Array) -> None:
    if old.shape != new.shape:
        raise RunError(f"{description} of {op!r} changes its shape from {old.shape} to {new.shape}")


def _replace_symbols(dims: Shape) -> Shape:
    return tuple(Symbol() if isinstance(dim, Symbol) else dim for dim in dims)


def _lower_initial_zeros(g: Emitter, var: Var) -> Value:
    """Emit the initial value of a loop-carried output. It broadcasts along unknown dimensions."""
    shape = [1 if isinstance(dim, Symbol) else dim for dim in var.dims]
    return g.op("Expand", g.const(0, var.dtype.storage_name), shape)


def _lower_shape_equality(g: Emitter, a: Value, b: Value) -> Value:
    return g.op("Equal", g.op("Shape", a), g.op("Shape", b))


def _lower_condition(g: Emitter, x: Value) -> Value:
    is_float = "float" in x.dtype
    return g.scalar(g.op("Abs", g.cast(x, FLOAT32)) > EPSILON if is_float else g.cast(x, BOOL))
