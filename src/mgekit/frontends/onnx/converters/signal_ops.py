"""Fourier transforms as matrix products, which suits the short frames of audio models."""

import math

import numpy as np

from mgekit.frontends.onnx.converter_registry import (
    NodeContext,
    register_converter,
    require_supported,
)
from mgekit.frontends.onnx.converters.slicing_ops import pad_axis
from mgekit.frontends.onnx.dim_arithmetic import compute_max, create_iota, get_shape
from mgekit.frontends.onnx.onnx_values import OnnxValue
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import check_axis, require
from mgekit.operators.core.shape import reshape, swapaxes
from mgekit.operators.indexing.getitem import take
from mgekit.operators.linalg.matmul import matmul

_MAX_DFT_LENGTH = 4096


def _build_dft(x: Var, length: int, inverse: bool, onesided: bool) -> Var:
    """Transform `x` of shape (..., time, 1 or 2), truncated or zero-padded to `length`."""
    require_supported(
        0 < length <= _MAX_DFT_LENGTH,
        f"the transform length must be from 1 to {_MAX_DFT_LENGTH}, got {length}",
    )
    half = length // 2 + 1
    input_length, output_length = (
        (half, length) if inverse and onesided else (length, half if onesided else length)
    )
    *outer, time, _ = get_shape(x)
    x = pad_axis(x[..., :input_length, :], x.ndim - 2, 0, compute_max(input_length - time, 0))
    phases = np.outer(np.arange(input_length), np.arange(output_length)) % length / length
    factors = np.round(np.exp((2j if inverse else -2j) * math.pi * phases), 15)
    factors = factors / length if inverse else factors
    if inverse and onesided:  # accounts for the conjugate-symmetric half
        factors[1 : (length + 1) // 2] *= 2
    parts = np.stack([factors, 1j * factors][: int(x.dims[-1])], 1)
    table = np.stack(
        [parts.real] if inverse and onesided else [parts.real, parts.imag],
        -1,
    )
    rows = reshape(x, [*outer, input_length * int(x.dims[-1])])
    y = matmul(rows, table.reshape(input_length * int(x.dims[-1]), -1))
    return reshape(y, [*outer, output_length, table.shape[-1]])


@register_converter("DFT")
def convert_dft(
    node: NodeContext,
    x: OnnxValue,
    length: OnnxValue | None = None,
    axis_input: OnnxValue | None = None,
    *,
    axis: int | None = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Var:
    if axis is None:
        axis = (
            (1 if node.opset < 20 else -2)
            if axis_input is None
            else axis_input.require_ints("axis")[0]
        )
    axis = check_axis(axis, x.rank)
    node.read_shape(x)
    if length is not None:
        (size,) = length.require_ints("dft_length")
    else:
        size = 2 * (int(x.dims[axis]) - 1) if inverse and onesided else int(x.dims[axis])
    y = _build_dft(swapaxes(x.var, axis, -2), size, bool(inverse), bool(onesided))
    return swapaxes(y, axis, -2)


@register_converter("STFT")
def convert_stft(
    node: NodeContext,
    x: OnnxValue,
    step: OnnxValue,
    window: OnnxValue | None = None,
    length: OnnxValue | None = None,
    *,
    onesided: int = 1,
) -> Var:
    require(window or length, "input 'window' or input 'frame_length' is required, got neither")
    size = length.require_ints("frame_length")[0] if length else int(window.dims[0])  # type: ignore[union-attr]
    signal = x.var if x.rank == 3 else reshape(x.var, [*x.dim_values, 1])
    (hop,) = step.get_entries()
    starts = create_iota((node.read_shape(x)[1] - size) // hop + 1, 0, 2) * hop
    frames = take(signal, starts + create_iota(size), 1)
    frames = frames if window is None else frames * reshape(window.var, [size, 1])
    return _build_dft(frames, size, False, bool(onesided))
