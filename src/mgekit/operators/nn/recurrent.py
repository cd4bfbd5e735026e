"""Recurrent networks: single steps (RNNCell, LSTMCell) and whole sequences (RNN, LSTM).

A sequence is (time, batch, features). The states, h and for an LSTM also c, are (layers *
directions, batch, hidden). An LSTM's gates come in the order input, forget, cell, output. As on
MegEngine's CPU, `dropout` has no effect. The last output, a reserve for the backward operator, is
empty: that operator recomputes the forward pass.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mgekit import params
from mgekit.dtypes import Array, DType
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, unify_dims, unify_shapes
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.autodiff.adjoint import compute_vjp
from mgekit.operators.control.loop import LoopBuilder, loop
from mgekit.operators.core.arithmetic import elemwise, sigmoid, tanh
from mgekit.operators.core.checks import (
    check_input_count,
    check_not_empty,
    check_positive,
    check_rank,
    get_float_dtype,
)
from mgekit.operators.core.shape import concat, reshape, shape_of, split_by_sizes, stack
from mgekit.operators.core.tensors import VarLike, as_var, constant
from mgekit.operators.indexing.slicing import flip
from mgekit.operators.linalg.matmul import linear

__all__ = ["lstm", "rnn"]

_ONNX_GATES = [0, 3, 1, 2]  # input, output, forget, cell
_ONNX_ACTIVATIONS = {"TANH": "Tanh", "RELU": "Relu", "IDENTITY": "Affine"}


def rnn(
    x: VarLike,
    state: VarLike,
    weights: VarLike,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    bias: bool = True,
    nonlinearity: str = "tanh",
) -> tuple[Var, Var]:
    """Run an Elman recurrent network over a sequence.

    Args:
        x: The sequence, as (time, batch, features).
        state: The first hidden state, as (layers * directions, batch, hidden).
        weights: All the weights in one tensor, as in MegEngine's `_flatten_weights`. For each
            layer and each of its directions come the input's matrix, the state's matrix and
            then the two biases.
        num_layers: The number of stacked layers.
        bidirectional: Whether each layer also runs backwards in time.
        bias: Whether `weights` contains biases.
        nonlinearity: "tanh", "relu" or "identity".

    Returns:
        The last layer's output at each step, as (time, batch, directions * hidden), and the
        final state.
    """
    state = as_var(state)
    hidden, mode = _get_hidden_size(state), nonlinearity.upper()
    param = params.RNN(num_layers, bidirectional, bias, hidden, 0, mode, "INFERENCE")
    y, last, _ = Operator(
        "RNN", [as_var(x), state, _reshape_to_rows(weights, hidden)], [param]
    ).outputs
    return y, last


def lstm(
    x: VarLike,
    state: tuple[VarLike, VarLike],
    weights: VarLike,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    bias: bool = True,
) -> tuple[Var, tuple[Var, Var]]:
    """Run an LSTM over a sequence.

    Args:
        x: The sequence, as (time, batch, features).
        state: The first hidden state and cell, each as (layers * directions, batch, hidden).
        weights: As for `rnn`. Each matrix and bias holds the input, forget, cell and output
            gates, in that order.
        num_layers: The number of stacked layers.
        bidirectional: Whether each layer also runs backwards in time.
        bias: Whether `weights` contains biases.

    Returns:
        The last layer's output at each step, and a pair of the final hidden state and cell.
    """
    if not isinstance(state, Sequence) or len(state) != 2:
        raise GraphError(f"state must be a pair (h, c), got {state!r:.80}")
    h, c = map(as_var, state)
    hidden = _get_hidden_size(h)
    param = params.LSTM(num_layers, bidirectional, bias, hidden, fwd_mode="INFERENCE")
    inputs = [as_var(x), h, c, _reshape_to_rows(weights, 4 * hidden)]
    y, h, c, _ = Operator("LSTM", inputs, [param]).outputs
    return y, (h, c)


def _get_hidden_size(state: Var) -> int:
    if state.ndim != 3:
        raise GraphError(
            f"state must have the shape (layers * directions, batch, hidden), got {state!r}"
        )
    return int(state.dims[2])


def _reshape_to_rows(weights: VarLike, rows: int) -> Var:
    flat = as_var(weights)
    return flat if flat.dims[:-1] == (rows,) else reshape(flat, [rows, -1])


def _get_gate_count(op: Operator) -> int:
    return 4 if op.type.startswith("LSTM") else 1


def _split_gates(preactivation: Var) -> list[Var]:
    return split_by_sizes(preactivation, [shape_of(preactivation, 1) // 4] * 4, 1)


def _compute_next_states(op: Operator, preactivation: Var, c: Var | None = None) -> list[Var]:
    """Compute one step from the weighted sum of the input and h."""
    if c is None:
        mode = op.param.nonlineMode
        return [preactivation if mode == "IDENTITY" else elemwise(mode, preactivation)]
    input_gate, forget, cell, output = _split_gates(preactivation)
    c = sigmoid(forget) * c + sigmoid(input_gate) * tanh(cell)
    return [sigmoid(output) * tanh(c), c]


def _compute_next_arrays(op: Operator, preactivation: Array, c: Array | None = None) -> list[Array]:
    """`_compute_next_states` in NumPy."""
    if c is None:
        mode = op.param.nonlineMode
        return [
            np.tanh(preactivation)
            if mode == "TANH"
            else preactivation.clip(0)
            if mode == "RELU"
            else preactivation
        ]
    input_gate, forget, cell, output = np.split(preactivation, 4, axis=1)
    c = c / (1 + np.exp(-forget)) + np.tanh(cell) / (1 + np.exp(-input_gate))
    return [np.tanh(c) / (1 + np.exp(-output)), c]


@register("RNNCell", "LSTMCell")
class RecurrentCell(Rules):
    """Inputs: x, w_ih, b_ih, h, w_hh, b_hh and, for an LSTM, c. An LSTM also outputs its gates."""

    def dtypes(self, op: Operator, *inputs: Var) -> list[DType]:
        count, outputs = (7, 3) if op.type == "LSTMCell" else (6, 1)
        check_input_count(op, count)
        return [get_float_dtype(*inputs)] * outputs

    def shapes(self, op: Operator, *inputs: Var) -> list[Shape]:
        x, w_ih, b_ih, h, w_hh, b_hh, *c = inputs
        check_rank("x", x, 2)
        check_rank("h", h, 2)
        batch, hidden = unify_dims(x.dims[0], h.dims[0], "the batch sizes"), h.dims[1]
        width = hidden * _get_gate_count(op)
        unify_shapes(w_ih.dims, (width, x.dims[1]), "the actual and expected shapes of w_ih")
        unify_shapes(w_hh.dims, (width, hidden), "the actual and expected shapes of w_hh")
        for bias in (b_ih, b_hh):
            pairs = zip(bias.dims[::-1], (width, batch))
            check_rank("a bias", bias, 1, 2)
            for size, full in pairs:
                unify_dims(
                    full if size == 1 else size, full, "the dimensions of a bias and the gates"
                )
        if not c:
            return [(batch, hidden)]
        state = unify_shapes(c[0].dims, (batch, hidden), "the shapes of c and h")
        return [state, state, (batch, width)]

    def decompose(self, op: Operator, *inputs: Var) -> list[Var]:
        x, w_ih, b_ih, h, w_hh, b_hh, *c = inputs
        preactivation = linear(x, w_ih, b_ih) + linear(h, w_hh, b_hh)
        states = _compute_next_states(op, preactivation, *c)
        if not c:
            return states
        # MegEngine stores the gates one after the other, regardless of the declared shape.
        return [*states, reshape(concat(_split_gates(preactivation)), shape_of(preactivation))]


class _LayerWeights(NamedTuple):
    """The weights of one direction of one layer, as arrays or as variables."""

    input: Any
    state: Any
    biases: Any  # (2, gates * hidden), or None


def _split_layer_weights(op: Operator, flat: Any, features: Any) -> Iterator[list[_LayerWeights]]:
    """Split the flat weights. Yields, for each layer, the weights of each direction."""
    p, flat, start = op.param, flat.reshape(-1), 0
    width, directions = p.hidden_size * _get_gate_count(op), 1 + p.bidirectional

    def take_matrix(rows: int, columns: Any) -> Any:
        nonlocal start
        begin, start = start, start + rows * columns
        return flat[begin:start].reshape([rows, columns])

    for _ in range(p.num_layers):
        yield [
            _LayerWeights(
                take_matrix(width, features),
                take_matrix(width, p.hidden_size),
                take_matrix(2, width) if p.bias else None,
            )
            for _ in range(directions)
        ]
        features = directions * p.hidden_size


def _infer_output_shapes(op: Operator, x: Var, states: Sequence[Var], flat: Var) -> list[Shape]:
    """Return the shapes of y and of the final states."""
    p, directions = op.param, 1 + op.param.bidirectional
    check_positive("num_layers", p.num_layers)
    check_positive("hidden_size", p.hidden_size)
    check_rank("x", x, 3)
    time, batch, features = x.dims
    check_not_empty("the time axis of x", [time])
    state: Shape = (p.num_layers * directions, batch, p.hidden_size)
    for initial_state in states:
        state = unify_shapes(state, initial_state.dims, "the expected and actual shapes of a state")
    inputs = features + (p.num_layers - 1) * directions * p.hidden_size
    columns = directions * (inputs + p.num_layers * (p.hidden_size + 2 * p.bias))
    expected = (p.hidden_size * _get_gate_count(op), columns)
    unify_shapes(flat.dims, expected, "the actual and expected shapes of the weights")
    return [(time, state[1], directions * p.hidden_size), *[state] * len(states)]


def _run_layers(op: Operator, x: Var, *others: Var) -> list[Var]:
    """Return y and the final states, with a loop for each layer and direction."""
    *states, flat = others
    finals: list[list[Var]] = []
    for layer in _split_layer_weights(op, flat, shape_of(x, 2)):
        ys = []
        for backwards, weights in enumerate(layer):
            preactivations = linear(flip(x, 0) if backwards else x, weights.input)
            if weights.biases is not None:
                preactivations = preactivations + (weights.biases[0] + weights.biases[1])
            y, *final = _scan(op, preactivations, weights.state, [s[len(finals)] for s in states])
            ys.append(flip(y, 0) if backwards else y)
            finals.append(final)
        x = concat(ys, 2)
    return [x, *map(stack, zip(*finals))]


def _scan(op: Operator, preactivations: Var, weight: Var, initial: list[Var]) -> list[Var]:
    """Return every h and the final states, given the weighted input of each step."""

    def build_step(step: LoopBuilder) -> None:
        sequence, states = (
            step.add_input(preactivations),
            [step.add_input(s, True) for s in initial],
        )
        preactivation = sequence[step.counter] + linear(states[0], step.add_input(weight))
        updated = _compute_next_states(op, preactivation, *states[1:])
        step.add_output(updated[0], "all")
        for state, value in zip(states, updated):
            step.assign(state, value)
            step.add_output(value, "last")
        step.set_condition(step.counter + 1 < shape_of(sequence, 0))

    return loop(build_step)


@register("RNN", "LSTM")
class Recurrent(Rules):
    """Maps x, the initial states and the flat weights to y, the final states and a reserve."""

    def dtypes(self, op: Operator, *inputs: Var) -> list[DType]:
        count = 4 if op.type == "LSTM" else 3
        check_input_count(op, count)
        return [get_float_dtype(*inputs)] * count

    def shapes(self, op: Operator, x: Var, *others: Var) -> list[Shape]:
        return [*_infer_output_shapes(op, x, others[:-1], others[-1]), (0,)]

    def kernel(self, op: Operator, x: Array, *others: Array) -> list[Array]:
        *states, flat = others
        finals: list[list[Array]] = []
        for layer in _split_layer_weights(op, flat, x.shape[2]):
            ys = []
            for order, weights in zip((1, -1), layer):
                bias = 0 if weights.biases is None else weights.biases.sum(0)
                current, steps = [state[len(finals)] for state in states], []
                for preactivation in x[::order] @ weights.input.T + bias:
                    current = _compute_next_arrays(
                        op, preactivation + current[0] @ weights.state.T, *current[1:]
                    )
                    steps.append(current[0])
                ys.append(np.stack(steps[::order]))
                finals.append(current)
            x = np.concatenate(ys, 2)
        return [x, *map(np.stack, zip(*finals)), np.zeros(0)]

    def decompose(self, op: Operator, *inputs: Var) -> list[Var]:
        return [*_run_layers(op, *inputs), constant([], op.output.dtype)]

    def lower(self, op: Operator, g: Emitter, x: Value, *others: Value) -> list[Value]:
        *states, flat = others
        p, directions = op.param, 1 + op.param.bidirectional
        if op.output.dims[1] == 0:  # ONNX Runtime's kernels reject an empty batch
            return NotImplemented
        attributes = {"direction": "bidirectional" if p.bidirectional else None}
        attributes |= _get_activation_attributes(op)
        source = op.inputs[-1] if flat.array is None else flat.array
        finals: list[list[Value]] = []
        for layer in _split_layer_weights(op, source, int(op.inputs[0].dims[2])):
            weights: list[Any] = _convert_weights_to_onnx(
                op, layer, np.stack if flat.array is not None else stack
            )
            if flat.array is None:
                weights = g.emit(weights, {op.inputs[-1]: flat})
            span = [len(finals) * directions], [(len(finals) + 1) * directions], [0]
            initial = states if p.num_layers == 1 else [g.op("Slice", s, *span) for s in states]
            y, *final = g.ops(
                op.type,
                x,
                *[*weights, None, None][:4],  # the bias is optional, and sequence_lens is omitted
                *initial,
                results=[None] * (1 + len(states)),
                hidden_size=p.hidden_size,
                **attributes,
            )
            if p.bidirectional:
                y = g.op("Transpose", y, perm=[0, 2, 1, 3])
                x = g.op("Reshape", y, [0, 0, 2 * p.hidden_size])
            else:
                x = g.op("Squeeze", y, [1])
            finals.append(final)
        last = [g.op("Concat", *s, axis=0) if len(s) > 1 else s[0] for s in zip(*finals)]
        return [x, *last, g.const(np.zeros(0), x.dtype)]


def _get_activation_attributes(op: Operator) -> dict[str, Any]:
    if op.type == "LSTM" or op.param.nonlineMode == "TANH":
        return {}
    activations = {"activations": _ONNX_ACTIVATIONS[op.param.nonlineMode]}
    affine = {"activation_alpha": 1.0, "activation_beta": 0.0}
    attributes = activations | affine if op.param.nonlineMode == "IDENTITY" else activations
    return {name: [value] * (1 + op.param.bidirectional) for name, value in attributes.items()}


def _convert_weights_to_onnx(
    op: Operator, layer: list[_LayerWeights], stack_function: Any
) -> list[Any]:
    """Return ONNX's W, R and, if there are biases, B."""
    hidden, gates, directions = op.param.hidden_size, _get_gate_count(op), len(layer)
    order = _ONNX_GATES if gates == 4 else slice(None)
    inputs, states, biases = zip(*layer)
    matrices = (
        stack_function(w).reshape([directions, gates, hidden, -1]) for w in (inputs, states)
    )
    weights = [w[:, order].reshape([directions, gates * hidden, -1]) for w in matrices]
    if op.param.bias:
        both = stack_function(biases).reshape([directions, 2, gates, hidden])
        weights.append(both[:, :, order].reshape([directions, -1]))
    return weights


@register("RNNBackward", "LSTMBackward")
class RecurrentBackward(Rules):
    """The inputs are x, y, the initial states, dy, the state gradients, the weights and a reserve.

    The outputs are the gradients of x, of the initial states and of the weights.
    """

    def _split_inputs(self, op: Operator) -> tuple[list[Var], list[Var]]:
        """Return the inputs of the forward operator, and the gradients of its outputs."""
        states = 2 if op.type == "LSTMBackward" else 1
        check_input_count(op, 5 + 2 * states)
        x, _, *others, flat, _ = op.inputs
        return [x, *others[:states], flat], others[states:]

    def dtypes(self, op: Operator, *inputs: Var) -> list[DType]:
        forward, dys = self._split_inputs(op)
        return [get_float_dtype(*forward, *dys)] * len(forward)

    def shapes(self, op: Operator, *inputs: Var) -> list[Shape]:
        (x, *states, flat), dys = self._split_inputs(op)
        for dy, shape in zip(dys, _infer_output_shapes(op, x, states, flat)):
            unify_shapes(dy.dims, shape, "the shapes of a gradient and its forward output")
        return [var.dims for var in (x, *states, flat)]

    def decompose(self, op: Operator, *inputs: Var) -> list[Var]:
        return compute_vjp(functools.partial(_run_layers, op), *self._split_inputs(op))
