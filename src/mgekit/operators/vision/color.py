"""CvtColor, on NHWC images. uint8 images use MegEngine's fixed-point arithmetic."""

import functools
import operator
from collections.abc import Sequence

from mgekit import params
from mgekit.dtypes import FLOAT32, INT32, UINT8
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, register
from mgekit.graph.shapes import Shape, unify_dims
from mgekit.operators.core.arithmetic import clip
from mgekit.operators.core.checks import check_divisible, check_dtype, check_rank
from mgekit.operators.core.shape import concat, get_dim_vars, repeat, reshape
from mgekit.operators.core.tensors import VarLike, as_var
from mgekit.operators.indexing.getitem import take

__all__ = ["cvt_color"]

_ALIASES = {"YCrCb2RGB": "YUV2RGB_NV21", "YCrCb2BGR": "YUV2BGR_NV21"}
# Each factor for floats, and in units of 1 / 2**14 for bytes.
_LUMA = {"R": (0.299, 4899), "G": (0.587, 9617), "B": (0.114, 1868)}
_TO_U, _TO_V = (0.492, 8061), (0.877, 14369)
_FROM_U = {"R": (2.032, 33292), "G": (-0.395, -6472)}
_FROM_V = {"G": (-0.581, -9519), "B": (1.140, 18678)}


def cvt_color(x: VarLike, mode: str) -> Var:
    """Convert NHWC images by one of MegEngine's modes, such as "RGB2GRAY" or "YUV2BGR_NV21".

    Args:
        x: NHWC images.
        mode: The name of the conversion.
    """
    return apply(
        "CvtColor", [as_var(x)], params.CvtColor(mode if mode in _ALIASES else mode.upper())
    )


def _parse_mode(mode: str) -> tuple[str, str, str]:
    """Return the source, the target, and the chroma layout if chroma is subsampled."""
    source, rest = _ALIASES.get(mode, mode).split("2", 1)
    target, _, layout = rest.partition("_")
    return source, target, layout


def _compute_weighted_sum(terms: Sequence[tuple[Var, tuple[float, int]]]) -> Var:
    if terms[0][0].dtype.is_float:
        return functools.reduce(operator.add, (x * factor for x, (factor, _) in terms))
    return (functools.reduce(operator.add, (x * fixed for x, (_, fixed) in terms)) + 2**13) // 2**14


def _convert_planes(x: Var, source: str, target: str) -> list[Var]:
    planes = {name: x[..., i : i + 1] for i, name in enumerate(source)}
    chroma_offset = 0.5 if x.dtype.is_float else 128
    if target == "GRAY":
        return [_compute_weighted_sum([(planes[name], factor) for name, factor in _LUMA.items()])]
    # Both YUV directions weight the channels in BGR order, regardless of the mode's name.
    if target == "YUV":
        y = _compute_weighted_sum(
            [(planes[name], _LUMA[other]) for name, other in zip("RGB", "BGR")]
        )
        u, v = (
            _compute_weighted_sum([(planes["R"] - y, _TO_U)]),
            _compute_weighted_sum([(planes["B"] - y, _TO_V)]),
        )
        return [y, u + chroma_offset, v + chroma_offset]
    chroma = [(planes["U"] - chroma_offset, _FROM_U), (planes["V"] - chroma_offset, _FROM_V)]
    return [
        planes["Y"]
        + _compute_weighted_sum(
            [(plane, factors[name]) for plane, factors in chroma if name in factors]
        )
        for name in target
    ]


def _convert_subsampled(x: Var, source: str, target: str, layout: str) -> list[Var]:
    """The first two thirds of the rows are luma. The rest has a U and a V for each 2x2 block."""
    n, rows, width, _ = get_dim_vars(x)
    third = rows // 3
    y, chroma = x[:, : 2 * third], x[:, 2 * third :]
    if target == "GRAY":
        return [y]
    if layout.startswith("NV"):
        chroma_planes = [chroma[:, :, i::2] for i in (0, 1)]
    else:
        chroma_planes = [reshape(chroma, [n, 2, third, width // 2, 1])[:, i] for i in (0, 1)]
    u, v = (repeat(repeat(plane - 128, 2, 1), 2, 2) for plane in chroma_planes)
    u, v = (u, v) if layout in ("NV12", "YU12") else (v, u)
    if source == "YUV":
        shifts = {"R": 359 * v // 256, "G": -((88 * u + 183 * v) // 256), "B": 454 * u // 256}
        return [y + shifts[name] for name in target]
    y = y * (257 * 18997) // 2**16 - 1160  # BT.601's range of 16 to 235, in 64ths
    shifts = {"R": 102 * v, "G": -25 * u - 52 * v, "B": 128 * u}
    return [(y + shifts[name]) // 64 for name in target]


@register()
class CvtColor(Rules):
    interpolates_pixels = True

    def shapes(self, op: Operator, x: Var) -> Shape:
        source, target, layout = _parse_mode(op.param.mode)
        check_rank("x", x, 4)
        check_dtype("x", x, *([UINT8] if layout else [UINT8, FLOAT32]))
        n, rows, width, channels = x.dims
        expected_channels = 1 if layout or source == "GRAY" else len(source)
        unify_dims(
            channels, expected_channels, f"the channel counts of x and the mode {op.param.mode}"
        )
        if layout:
            check_divisible("the height of x", rows, 3 if layout.startswith("NV") else 6)
            check_divisible("the width of x", width, 2)
            rows = rows // 3 * 2
        return (n, rows, width, 1 if target == "GRAY" else 3)

    def decompose(self, op: Operator, x: Var) -> Var:
        source, target, layout = _parse_mode(op.param.mode)
        if source == "GRAY":
            return concat([x] * 3, 3)
        if "YUV" not in source and target in ("RGB", "BGR"):
            return take(x, [source.index(name) for name in target], 3)
        if x.dtype.is_float:
            return concat(_convert_planes(x, source, target), 3)
        x = x.astype(INT32)
        planes = (
            _convert_subsampled(x, source, target, layout)
            if layout
            else _convert_planes(x, source, target)
        )
        return clip(concat(planes, 3), 0, 255).astype(UINT8)
