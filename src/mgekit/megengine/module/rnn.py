"""The recurrent layers."""

from typing import Any

import numpy as np

from mgekit import ops, params
from mgekit.errors import UnsupportedError
from mgekit.graph.nodes import Operator
from mgekit.megengine import functional as F
from mgekit.megengine.functional.operator_helpers import apply_raw_operator, get_dim_tensor
from mgekit.megengine.lazy.operands import to_var, unwrap_tensors
from mgekit.megengine.module import init
from mgekit.megengine.module.module import Module
from mgekit.megengine.tensor import Parameter, Tensor, wrap_var


class _RecurrentLayer(Module):
    hidden_size: int

    def reset_parameters(self) -> None:
        """Reinitialize every weight and bias randomly."""
        for weight in self.parameters():
            init.uniform_(weight, -(self.hidden_size**-0.5), self.hidden_size**-0.5)


class RNNCellBase(_RecurrentLayer):
    """The weights of one step, with `num_chunks` gates."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool, num_chunks: int) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self.gate_hidden_size = rows = num_chunks * hidden_size
        self.weight_ih = Parameter(np.zeros((rows, input_size), np.float32))
        self.weight_hh = Parameter(np.zeros((rows, hidden_size), np.float32))
        bias_class = Parameter if bias else Tensor
        self.bias_ih, self.bias_hh = (bias_class(np.zeros(rows, np.float32)) for _ in range(2))
        self.reset_parameters()

    def _get_operands(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [x, self.weight_ih, self.bias_ih, h, self.weight_hh, self.bias_hh]

    def _create_zero_state(self, x: Tensor) -> Tensor:
        return F.zeros((get_dim_tensor(x, 0), self.hidden_size))


class RNNCell(RNNCellBase):
    """One step of an Elman RNN."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh"
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 1)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        inputs = self._get_operands(input, self._create_zero_state(input) if hx is None else hx)
        return apply_raw_operator("RNNCell", inputs, params.RNNCell(self.nonlinearity.upper()))


class LSTMCell(RNNCellBase):
    """One step of an LSTM, whose state is a pair (h, c)."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        super().__init__(input_size, hidden_size, bias, 4)

    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Tensor]:
        h, c = [self._create_zero_state(input)] * 2 if hx is None else hx
        step = Operator(
            "LSTMCell", map(to_var, [*self._get_operands(input, h), c]), [params.Empty()]
        )
        return wrap_var(step.outputs[0]), wrap_var(step.outputs[1])


class RNNBase(_RecurrentLayer):
    """Stacked cells over (time, batch, features), or with `batch_first` (batch, time, features).

    Only `_flatten_weights` is used. `cells` exists because checkpoints contain its weights.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0,
        bidirectional: bool = False,
        proj_size: int = 0,
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.dropout = bias, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        self.num_directions = directions = 1 + bool(bidirectional)
        input_sizes = [input_size] + [directions * hidden_size] * (num_layers - 1)
        self.cells = [[self._create_cell(size) for _ in range(directions)] for size in input_sizes]
        columns = directions * sum(size + hidden_size + 2 * bool(bias) for size in input_sizes)
        shape = (self.cells[0][0].gate_hidden_size, columns)
        self._flatten_weights = Parameter(np.zeros(shape, np.float32))
        self.reset_parameters()

    def _create_cell(self, input_size: int) -> RNNCellBase:
        raise NotImplementedError

    def _run_layers(self, x: Any, state: Any, weights: Any, **options: Any) -> tuple[Tensor, Any]:
        raise NotImplementedError

    def init_hidden(self, batch_size: Any) -> Any:
        """Return the initial state of zeros, which is the default for `hx`."""
        return F.zeros((self.num_directions * self.num_layers, batch_size, self.hidden_size))

    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        if self.proj_size:
            raise UnsupportedError(
                f"proj_size must be 0, got {self.proj_size}: only cuDNN defines the projection"
            )
        x = input.transpose(1, 0, 2) if self.batch_first else input
        state = self.init_hidden(get_dim_tensor(x, 1)) if hx is None else hx
        y, state = self._run_layers(
            *unwrap_tensors([x, state, self._flatten_weights]),
            num_layers=self.num_layers,
            bidirectional=self.bidirectional,
            bias=self.bias,
        )
        return y.transpose(1, 0, 2) if self.batch_first else y, state


class RNN(RNNBase):
    """An Elman RNN. It also accepts `nonlinearity`, which is "tanh" or "relu"."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.nonlinearity = kwargs.pop("nonlinearity", "tanh")
        super().__init__(*args, **kwargs)

    def _create_cell(self, input_size: int) -> RNNCellBase:
        return RNNCell(input_size, self.hidden_size, self.bias, self.nonlinearity)

    def _run_layers(self, x: Any, state: Any, weights: Any, **options: Any) -> tuple[Tensor, Any]:
        y, h = ops.rnn(x, state, weights, nonlinearity=self.nonlinearity, **options)
        return wrap_var(y), wrap_var(h)


class LSTM(RNNBase):
    """A long short-term memory, whose state is a pair (h, c)."""

    def _create_cell(self, input_size: int) -> RNNCellBase:
        return LSTMCell(input_size, self.hidden_size, self.bias)

    def init_hidden(self, batch_size: Any) -> Any:
        return super().init_hidden(batch_size), super().init_hidden(batch_size)

    def _run_layers(self, x: Any, state: Any, weights: Any, **options: Any) -> tuple[Tensor, Any]:
        y, (h, c) = ops.lstm(x, state, weights, **options)
        return wrap_var(y), (wrap_var(h), wrap_var(c))
