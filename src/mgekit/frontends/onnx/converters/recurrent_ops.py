"""RNN, GRU and LSTM, as MegEngine's operators where they exist, and otherwise as a scan."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mgekit import params
from mgekit.frontends.onnx.converter_registry import (
    NodeContext,
    register_converter,
    require_choice,
    require_supported,
)
from mgekit.frontends.onnx.converters.control_flow_ops import build_scan
from mgekit.frontends.onnx.converters.elementwise_ops import clamp_values
from mgekit.frontends.onnx.converters.indexing_ops import reverse_sequences
from mgekit.frontends.onnx.dim_arithmetic import DimValue, align_to_axis, create_iota, get_shape
from mgekit.frontends.onnx.onnx_values import OnnxValue, wrap_var
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.shapes import require
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core import reduce
from mgekit.operators.core.shape import concat, expand_dims, reshape, stack, swapaxes, zeros
from mgekit.operators.indexing.getitem import take
from mgekit.operators.indexing.slicing import flip
from mgekit.operators.linalg.matmul import linear

_Activation = Callable[[Var], Var]

#: Each activation function, and the defaults of its alpha and beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Var], tuple[float, ...]]] = {
    "relu": (a.relu, ()),
    "tanh": (a.tanh, ()),
    "sigmoid": (a.sigmoid, ()),
    "softplus": (a.softplus, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "leakyrelu": (a.prelu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: a.elemwise("COND_LT_MOV", alpha, x, x), (1.0,)),
    "elu": (lambda x, alpha: a.relu(x) + alpha * a.expm1(a.minimum(x, 0)), (1.0,)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * a.tanh(x * beta), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: clamp_values(x * alpha + beta, 0, 1), (0.2, 0.5)),
}
_DEFAULT_ACTIVATIONS = {
    "RNN": ["tanh"],
    "GRU": ["sigmoid", "tanh"],
    "LSTM": ["sigmoid", "tanh", "tanh"],
}
_GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}


@dataclass
class _RecurrentCell:
    """One direction of a layer. The weights have ONNX's order of gates."""

    op_type: str
    hidden: int
    input_weight: Var
    state_weight: Var
    biases: Var  # (2, gates * hidden), for the input and for the state
    peepholes: Var | None
    functions: list[_Activation]
    clip: float | None
    input_forget: bool
    linear_before_reset: bool

    def _activate_gate(self, index: int, x: Var) -> Var:
        return self.functions[index](
            x if self.clip is None else clamp_values(x, -self.clip, self.clip)
        )

    def _split_gates(self, x: Var) -> list[Var]:
        return [x[..., i : i + self.hidden] for i in range(0, int(x.dims[-1]), self.hidden)]

    def compute_next_states(self, weighted: Var, h: Var, c: Var | None = None) -> list[Var]:
        """Return the next states. `weighted` is the input's projection onto the gates."""
        if self.op_type == "GRU":
            return [self._compute_gru_state(weighted, h)]
        gates = weighted + linear(h, self.state_weight, self.biases[1])
        if c is None:
            return [self._activate_gate(0, gates)]
        input_gate, output, forget, cell = self._split_gates(gates)
        peephole = None if self.peepholes is None else self._split_gates(self.peepholes)
        if peephole:
            input_gate, forget = input_gate + peephole[0] * c, forget + peephole[2] * c
        input_gate = self._activate_gate(0, input_gate)
        c = (1 - input_gate if self.input_forget else self._activate_gate(0, forget)) * c
        c = c + input_gate * self._activate_gate(1, cell)
        return [
            self._activate_gate(0, output + peephole[1] * c if peephole else output)
            * self.functions[2](c),
            c,
        ]

    def _compute_gru_state(self, weighted: Var, h: Var) -> Var:
        boundary = 2 * self.hidden
        weight, bias = self.state_weight, self.biases[1]
        gates = self._activate_gate(
            0, weighted[:, :boundary] + linear(h, weight[:boundary], bias[:boundary])
        )
        update, reset = self._split_gates(gates)
        if self.linear_before_reset:
            recurrent_term = reset * linear(h, weight[boundary:], bias[boundary:])
        else:
            recurrent_term = linear(reset * h, weight[boundary:], bias[boundary:])
        return (1 - update) * self._activate_gate(
            1, weighted[:, boundary:] + recurrent_term
        ) + update * h


def _create_activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[_Activation]:
    parameters = iter(alphas), iter(betas)
    for name in names:
        require_choice("activation", name, *_ACTIVATIONS)
        function, defaults = _ACTIVATIONS[name]
        values = [next(source, default) for source, default in zip(parameters, defaults)]
        yield lambda x, function=function, values=values: function(x, *values)  # type: ignore[misc]


def _build_native_layer(
    cell: _RecurrentCell, activation: str, x: Var, states: list[Var]
) -> list[Var]:
    """Return the hidden state of each time step and the final states, from one operator."""
    gates = [0, 2, 3, 1] if cell.op_type == "LSTM" else [0]
    parts = [cell.input_weight, cell.state_weight, cell.biases[0], cell.biases[1]]
    flat = concat([reshape(take(reshape(w, [len(gates), -1]), gates, 0), [-1]) for w in parts])
    weights = reshape(flat, [len(gates) * cell.hidden, -1])
    param: Any = params.LSTM(hidden_size=cell.hidden, fwd_mode="INFERENCE")
    if cell.op_type == "RNN":
        param = params.RNN(hidden_size=cell.hidden, nonlineMode=activation, fwd_mode="INFERENCE")
    inputs = [x, *(expand_dims(state, 0) for state in states), weights]
    y, *finals, _ = Operator(cell.op_type, inputs, [param]).outputs
    return [y, *(final[0] for final in finals)]


def _build_scanned_layer(
    cell: _RecurrentCell, x: Var, states: list[Var], valid: Var | None, time: DimValue
) -> list[Var]:
    """Return all hidden states and the final states. A step that is not `valid` keeps them."""

    def run_time_step(*values: OnnxValue) -> list[OnnxValue]:
        old, (weighted, *mask) = (
            [v.var for v in vs] for vs in (values[: len(states)], values[len(states) :])
        )
        new = cell.compute_next_states(weighted, *old)
        new = [a.where(mask[0], *pair) for pair in zip(new, old)] if mask else new
        return [wrap_var(v, "float32") for v in (*new, new[0])]

    sequences = [wrap_var(linear(x, cell.input_weight, cell.biases[0]), "float32")]
    sequences += [] if valid is None else [wrap_var(valid, "bool")]
    *finals, y = build_scan(
        run_time_step, [wrap_var(v, "float32") for v in states], sequences, time
    )
    return [y.var, *(final.var for final in finals)]


@register_converter("RNN", "GRU", "LSTM")
def convert_recurrent(
    node: NodeContext,
    x: OnnxValue,
    *inputs: OnnxValue | None,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> list[Var]:
    op_type, default_names = node.op_type, _DEFAULT_ACTIVATIONS[node.op_type]
    require_choice("direction", direction, "forward", "reverse", "bidirectional")
    w, r, bias, lengths, h, c, peepholes = (
        v.var if v else None for v in (*inputs, *[None] * 7)[:7]
    )
    require(w is not None and r is not None, "the inputs 'W' and 'R' are required")
    require(x.rank == 3, f"input 'X' must have rank 3, got {x.rank}")
    assert w is not None and r is not None
    hidden = hidden_size or int(r.dims[2])
    reversals = {"forward": [False], "reverse": [True]}.get(direction, [False, True])
    names = [name.lower() for name in activations] or default_names * len(reversals)
    expected_count = len(default_names) * len(reversals)
    require_supported(
        len(names) >= expected_count,
        f"activations must have {expected_count} entries, got {len(names)}",
    )
    functions = list(_create_activations(names, activation_alpha, activation_beta))
    data = swapaxes(x.var, 0, 1) if layout else x.var
    time, batch, _ = get_shape(data)
    initial = [v if v is None or not layout else swapaxes(v, 0, 1) for v in (h, c)]
    if lengths is not None and lengths.value is not None and isinstance(time, int):
        node.read_shape(x)
        lengths = None if (lengths.value == time).all() else lengths
    valid = None if lengths is None else create_iota(time, 0, 3) < align_to_axis(lengths, 1, 3)

    def reverse_time(v: Var) -> Var:
        return flip(v, 0) if lengths is None else reverse_sequences(v, lengths)

    columns = []
    for i, reverse in enumerate(reversals):
        activation_range = slice(i * len(default_names), (i + 1) * len(default_names))
        biases = (
            zeros([2, _GATE_COUNTS[op_type] * hidden])
            if bias is None
            else reshape(bias[i], [2, -1])
        )
        peephole = None if peepholes is None else peepholes[i]
        options = clip, bool(input_forget), bool(linear_before_reset)
        cell = _RecurrentCell(
            op_type, hidden, w[i], r[i], biases, peephole, functions[activation_range], *options
        )
        states = [zeros([batch, hidden]) if v is None else v[i] for v in initial]
        states, steps = states[: 1 + (op_type == "LSTM")], reverse_time(data) if reverse else data
        is_native = op_type != "GRU" and names[activation_range] in (default_names, ["relu"])
        is_native = is_native and clip is None and peephole is None and not input_forget
        if is_native and (lengths is None or not node.is_output_used(2)):
            y, *finals = _build_native_layer(
                cell, names[activation_range][0].upper(), steps, states
            )
            if lengths is not None:
                is_last = a.equal(create_iota(time, 0, 3), align_to_axis(lengths - 1, 1, 3))
                finals[0] = reduce.sum(a.where(is_last, y, 0), 0)
        else:
            y, *finals = _build_scanned_layer(
                cell, steps, states, valid, node.read_shape(x.wrap_result(data))[0]
            )
        if valid is not None:
            y, finals = a.where(valid, y, 0), [a.where(valid[0], v, 0) for v in finals]
        columns.append([reverse_time(y) if reverse else y, *finals])
    ys, *final_states = zip(*columns)
    if layout:
        return [stack(ys, 2).transpose([1, 0, 2, 3]), *(stack(v, 1) for v in final_states)]
    return [stack(ys, 1), *(stack(v, 0) for v in final_states)]
