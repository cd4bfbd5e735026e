"""BatchNorm and its backward operator.

The inputs are x, scale and bias, and then the running mean and variance, which are optional in
training. The statistics are reduced over the axes on which the scale has size 1. The outputs are
the batch's mean and 1 / sqrt(variance + eps), an empty reserve, and last `y`. Training with running
statistics prepends their new values. MegEngine also writes those back into its parameters. In
mgekit every run starts from the stored values, and so matches MegEngine's first run.
"""

from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import BYTE, FLOAT32, DType
from mgekit.errors import GraphError
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, Symbol, unify_dims, unify_shapes
from mgekit.operators.core.arithmetic import promote_operands, sqrt
from mgekit.operators.core.checks import (
    check_input_count,
    check_min_rank,
    check_rank,
    get_float_dtype,
)
from mgekit.operators.core.reduce import count_elements, reduce_to
from mgekit.operators.core.shape import full, reshape, shape_of
from mgekit.operators.core.tensors import VarLike, as_var, constant, parameter
from mgekit.operators.nn.norms import reshape_to_nchw

__all__ = ["batch_norm"]


def batch_norm(
    x: VarLike,
    running_mean: VarLike = None,
    running_var: VarLike = None,
    weight: VarLike = None,
    bias: VarLike = None,
    *,
    training: bool = False,
    momentum: float = 0.9,
    eps: float = 1e-5,
) -> Var:
    """Normalize the channels, on axis 1. The other tensors have one value for each channel.

    Training uses the statistics of the batch. Running ones are then optional, and only MegEngine
    updates them, by `momentum`; they are arrays, or parameters of the shape (1, C, 1, 1).

    Args:
        x: The tensor.
        running_mean: The mean to use outside training.
        running_var: The variance to use outside training.
        weight: Multiplies the normalized values.
        bias: Added afterwards.
        training: Whether to use the statistics of the batch.
        momentum: The fraction of the running statistics that an update keeps.
        eps: Added to the variance.
    """
    options: Any = {"training": training, "momentum": momentum, "eps": eps}
    return apply_batch_norm(x, running_mean, running_var, weight, bias, **options)[0]


def apply_batch_norm(
    x: VarLike,
    running_mean: VarLike = None,
    running_var: VarLike = None,
    weight: VarLike = None,
    bias: VarLike = None,
    *,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Var]:
    """Return the result of `batch_norm`, and then the running statistics if they are updated."""
    (x,) = promote_operands(x, floating=True)
    check_min_rank("x", x, 2)
    if (running_mean is None) != (running_var is None):
        raise GraphError("running_mean and running_var must be passed together, got only one")
    if not training and running_mean is None:
        raise GraphError("training=False requires running_mean and running_var, got None")
    shape = [1, shape_of(x, 1), 1, 1]
    inputs = [
        reshape_to_nchw(x),
        full(shape, 1) if weight is None else _reshape_per_channel(weight),
        full(shape, 0) if bias is None else _reshape_per_channel(bias),
    ]
    if running_mean is not None:
        for name, statistic in (("running_mean", running_mean), ("running_var", running_var)):
            statistic_var = _reshape_per_channel(statistic)
            is_new_state = training and not isinstance(statistic, Var)
            inputs.append(parameter(statistic_var.value, name) if is_new_state else statistic_var)
    param = params.BN("DIM_1C11", "TRAINING" if training else "INFERENCE", eps, 1 - momentum)
    *updated, _, _, _, y = Operator("BatchNorm", inputs, [param]).outputs
    return [y if x.ndim == 4 else reshape(y, shape_of(x)), *updated]


def _reshape_per_channel(x: VarLike) -> Var:
    if not isinstance(x, Var):
        return constant(np.reshape(x, (1, -1, 1, 1)), FLOAT32)
    x = as_var(x).astype(FLOAT32)
    return x if x.ndim == 4 else reshape(x, [1, -1, 1, 1])


def _infer_statistic_shape(op: Operator, x: Var, scale: Var, *others: Var) -> Shape:
    check_rank("x", x, 4)
    check_rank("scale", scale, 4)
    dims = scale.dims
    for other in others:
        dims = unify_shapes(dims, other.dims, "the shapes of the weights and statistics")
    channels = 3 if op.param.param_dim == "DIM_111C" else 1
    for axis, size in enumerate(dims):
        if axis == channels or (size != 1 and not isinstance(size, Symbol)):
            unify_dims(size, x.dims[axis], f"the dimensions of scale and x along axis {axis}")
    return dims


def _has_statistics_update(op: Operator) -> bool:
    return op.param.fwd_mode == "TRAINING" and len(op.inputs) == 5


@register()
class BatchNorm(Rules):
    propagates_error = True

    def dtypes(self, op: Operator, x: Var, scale: Var, bias: Var, *running: Var) -> list[DType]:
        counts = (3, 5) if op.param.fwd_mode == "TRAINING" else (5,)
        check_input_count(op, *counts)
        statistics = [get_float_dtype(scale, bias, *running)] * (
            4 if _has_statistics_update(op) else 2
        )
        return [*statistics, BYTE, get_float_dtype(x)]

    def shapes(self, op: Operator, x: Var, *weights: Var) -> list[Shape]:
        return [*[_infer_statistic_shape(op, x, *weights)] * (len(op.outputs) - 2), (0,), x.dims]

    def decompose(self, op: Operator, *inputs: Var) -> list[Var]:
        x, scale, bias, *running = (var.astype(FLOAT32) for var in inputs)
        updated = []
        if op.param.fwd_mode == "INFERENCE":
            mean, variance = running
            rstd = 1 / sqrt(variance + op.param.epsilon)
            # Factors that do not depend on x fold into constants, and then into a convolution.
            factor = scale * rstd
            y = x * factor + (bias - mean * factor)
        else:
            count = count_elements(x) / count_elements(scale)
            mean = reduce_to("SUM", x, shape_of(scale)) / count
            deviation = x - mean
            squares = reduce_to("SUM", deviation * deviation, shape_of(scale))
            rstd = 1 / sqrt(squares / count + op.param.epsilon)
            y = deviation * (scale * rstd) + bias
            average_factor, batch = op.param.avg_factor, (mean, squares / (count - 1))
            updated = [
                old * (1 - average_factor) + new * average_factor
                for old, new in zip(running, batch)
            ]
        results = [*updated, mean, rstd, constant(np.zeros(0, np.uint8), BYTE), y]
        return [result.astype(var.dtype) for result, var in zip(results, op.outputs)]

    def gradient(self, op: Operator, *dys: Var | None) -> list[Var]:
        if op.param.fwd_mode != "TRAINING" or any(dy is not None for dy in dys[:-1]):
            return NotImplemented
        (x, scale), (mean, rstd, reserve) = op.inputs[:2], op.outputs[-4:-1]
        inputs: Any = [x, dys[-1], mean, rstd, scale, reserve]
        dscale, dbias, dx = Operator("BatchNormBackward", inputs, op.params).outputs
        return [dx, dscale, dbias]


@register()
class BatchNormBackward(Rules):
    """Maps x, dy, the two batch statistics, the scale and the reserve to dscale, dbias and dx."""

    def dtypes(
        self, op: Operator, x: Var, dy: Var, mean: Var, rstd: Var, scale: Var, reserve: Var
    ) -> list[DType]:
        return [*[get_float_dtype(scale, mean, rstd)] * 2, get_float_dtype(x, dy)]

    def shapes(self, op: Operator, x: Var, dy: Var, *others: Var) -> list[Shape]:
        return [
            *[_infer_statistic_shape(op, x, *others[:3])] * 2,
            unify_shapes(x.dims, dy.dims, "the shapes of x and dy"),
        ]

    def decompose(self, op: Operator, *inputs: Var) -> list[Var]:
        x, dy, mean, rstd, scale = (var.astype(FLOAT32) for var in inputs[:5])
        # Only the per-channel terms are scaled by `rstd`, which saves passes over the image.
        deviation, shape = x - mean, shape_of(scale)
        dbias = reduce_to("SUM", dy, shape)
        dscale = reduce_to("SUM", dy * deviation, shape) * rstd
        count = count_elements(x) / count_elements(scale)
        dx = (dy - dbias / count - deviation * (dscale * rstd / count)) * (scale * rstd)
        results = [dscale, dbias, dx]
        return [result.astype(var.dtype) for result, var in zip(results, op.outputs)]
