"""The entries of the exporter's operator table that a session wraps or replaces.

Each calls a function of `kernels`. The variable `require` is in scope in all generated code.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from mgekit.export.pytorch.operator_table import OPERATOR_TABLE
from mgekit.export.pytorch.translator import NodeTranslator, Translator, format_literal
from mgekit.onnx_ir.nodes import Node, Value


class SessionTranslator(Translator):
    def __init__(self, algorithm: str, prefers_channels_last: Callable[[str], bool]) -> None:
        """`algorithm` is for `kernels.convolve`, and `prefers_channels_last` takes a dtype."""
        super().__init__(OPERATOR_TABLE | _SESSION_ENTRIES, {})
        self.algorithm, self.prefers_channels_last = algorithm, prefers_channels_last
        #: The placeholders of the constants that are to be stored channels-last.
        self.channels_last_constants: set[str] = set()
        #: The seed of each element of the generated code's `generators`.
        self.seeds: list[int] = []

    def check_index(self, x: Value, index: Value, axis: int) -> Value:
        """Return `index` as a non-negative int64, checked now if possible and else at run time."""
        dims = x.dims if x.array is None else x.array.shape
        dim, array = dims[axis] if dims else None, index.array
        if array is not None and isinstance(dim, int) and np.all((array >= 0) & (array < dim)):
            return index.emitter.const(array, "int64")
        length = f"{self.format_tensor(x)}.shape[{axis}]"
        return self.wrap_value(index, f"check_index(require, {{}}, {length})")

    def format_matmul(self, function: str, *operands: str) -> str:
        return f"call_in_full_precision({function}, {', '.join(operands)})"

    def add_generator(self, node: Node) -> str:
        self.seeds.append(int(node.attributes["seed"]))
        return f"generators[{len(self.seeds) - 1}]"


def _translate_conv(t: SessionTranslator, node: Node, x: Value, w: Value, *terms: Value) -> str:
    get, rank = node.attributes.get, len(node.attributes["kernel_shape"])
    pads = [int(pad) for pad in get("pads", [0] * 2 * rank)]
    if pads[:rank] != pads[rank:]:
        all_pads = [0, 0, *pads[:rank], 0, 0, *pads[rank:]]
        x, pads = t.wrap_value(x, f"pad({{}}, {all_pads}, 'constant', 0)"), [0] * rank
    geometry = (
        [int(stride) for stride in get("strides", [1] * rank)],
        pads[:rank],
        [int(dilation) for dilation in get("dilations", [1] * rank)],
        node.op_type == "ConvTranspose",
        [int(pad) for pad in get("output_padding", [0] * rank)],
        int(get("group", 1)),
    )
    if rank == 2 and t.prefers_channels_last(x.dtype):
        t.channels_last_constants.add(t.format_tensor(w))
    operands = ", ".join(map(t.format_tensor, [x, w, *terms, None, None][:4]))
    bound = format_literal(get("bound")) if get("bound") else None
    # cuDNN's other algorithms, such as Winograd's, would add noise to exact zeros and counts.
    algorithm = "direct" if node.is_exact else t.algorithm
    return f"convolve({operands}, {geometry}, {bound}, {algorithm!r})"


def _translate_matmul(t: SessionTranslator, node: Node, a: Value, b: Value) -> str:
    if "float" not in a.dtype:
        return f"multiply_integer_matrices({t.format_tensor(a)}, {t.format_tensor(b)})"
    return t.format_matmul("torch.matmul", t.format_tensor(a), t.format_tensor(b))


def _translate_gemm(
    t: SessionTranslator, node: Node, a: Value, b: Value, c: Value | None = None
) -> str:
    x = t.format_tensor(a) + ".T" * node.attributes.get("transA", 0)
    y = t.format_tensor(b) + ".T" * node.attributes.get("transB", 0)
    if c is None:
        return t.format_matmul("torch.matmul", x, y)
    return t.format_matmul("torch.addmm", t.format_tensor(c), x, y)


def _translate_linear(t: SessionTranslator, node: Node, *inputs: Value | None) -> str:
    return t.format_matmul("F.linear", *map(t.format_tensor, inputs))


def _translate_layer_norm(t: SessionTranslator, node: Node, x: Value, *weights: Value) -> Any:
    rank = -node.attributes["axis"]
    if not x.dims or any(w.dims != x.dims[-rank:] for w in weights if w):
        return OPERATOR_TABLE[node.op_type](t, node, x, *weights)
    data, affine = t.format_tensor(x), ", ".join(map(t.format_tensor, weights))
    eps = format_literal(np.float32(node.attributes.get("epsilon", 1e-5)))
    return f"F.layer_norm({data}, {data}.shape[-{rank}:], {affine}, eps={eps})"


def _translate_mul_add(t: SessionTranslator, node: Node, *inputs: Value) -> str:
    x, scale, shift = map(t.format_tensor, inputs)
    return f"torch.addcmul({shift}, {x}, {scale})"


def _translate_attention(t: SessionTranslator, node: Node, *inputs: Value | None) -> str:
    scale = format_literal(node.attributes["scale"])
    return t.format_matmul("compute_attention", *map(t.format_tensor, inputs), scale)


def _translate_division(t: SessionTranslator, node: Node, a: Value, b: Value) -> Any:
    if not (t.get_scalars(a) and t.get_scalars(b)):
        if "float" in b.dtype:  # CUDA would multiply by the reciprocal of a Python scalar
            b = t.wrap_value(b, "{}")
        elif b.array is None or not b.array.all():
            b = t.wrap_value(b, "check_divisor(require, {})")
    return OPERATOR_TABLE[node.op_type](t, node, a, b)


def _translate_quantize(
    t: SessionTranslator, node: Node, x: Value, scale: Value, zero_point: Value | None
) -> Any:
    """The scale is a divisor, and so a tensor as in `_translate_division`."""
    return OPERATOR_TABLE[node.op_type](t, node, x, t.wrap_value(scale, "{}"), zero_point)


def _translate_gather(t: SessionTranslator, node: Node, x: Value, index: Value) -> Any:
    scalars, axis = t.get_scalars(index), node.attributes.get("axis", 0)
    if scalars and (scalars.is_scalar or (x in t.scalars and index.array is not None)):
        return OPERATOR_TABLE["Gather"](t, node, x, index)  # Python checks the index
    index = t.check_index(x, index, axis)
    return f"gather_slices({t.format_tensor(x)}, {t.format_tensor(index)}, {axis})"


def _translate_gather_elements(t: SessionTranslator, node: Node, x: Value, index: Value) -> str:
    axis = node.attributes.get("axis", 0)
    index = t.check_index(x, index, axis)
    return f"{t.format_tensor(x)}.gather({axis}, {t.format_tensor(index)})"


def _translate_gather_nd(t: SessionTranslator, node: Node, x: Value, index: Value) -> str:
    return f"gather_nd({t.format_tensor(x)}, {t.format_tensor(index)}, require)"


def _translate_scatter(
    t: SessionTranslator, node: Node, x: Value, index: Value, values: Value
) -> str:
    axis = node.attributes.get("axis", 0)
    function = "torch.scatter_add" if node.attributes.get("reduction") == "add" else "scatter_last"
    operands = map(t.format_tensor, (t.check_index(x, index, axis), values))
    return f"{function}({t.format_tensor(x)}, {axis}, {', '.join(operands)})"


def _translate_roi_align(
    t: SessionTranslator, node: Node, x: Value, boxes: Value, images: Value
) -> Any:
    return OPERATOR_TABLE[node.op_type](t, node, x, boxes, t.check_index(x, images, 0))


def _translate_roi_pool(t: SessionTranslator, node: Node, x: Value, rois: Value) -> Any:
    rois = t.wrap_value(rois, f"check_rois(require, {{}}, {t.format_tensor(x)}.shape[0])")
    return OPERATOR_TABLE[node.op_type](t, node, x, rois)


def _translate_random(function: str, t: SessionTranslator, node: Node, like: Value) -> str:
    options = f"dtype=torch.{node.outputs[0].dtype}, device=$device"
    shape = f"{t.format_tensor(like)}.shape"
    return f"{function}({shape}, generator={t.add_generator(node)}, {options})"


def _translate_multinomial(t: SessionTranslator, node: Node, logits: Value) -> str:
    count = int(node.attributes["sample_size"])
    return f"sample_categories({t.format_tensor(logits)}, {count}, {t.add_generator(node)})"


_SESSION_ENTRIES: dict[str, NodeTranslator] = {
    **dict.fromkeys(["Conv", "ConvTranspose"], _translate_conv),
    **dict.fromkeys(["Div", "FloorDiv", "Mod"], _translate_division),
    "MatMul": _translate_matmul,
    "Gemm": _translate_gemm,
    "Linear": _translate_linear,
    "LayerNormalization": _translate_layer_norm,
    "MulAdd": _translate_mul_add,
    "Attention": _translate_attention,
    "QuantizeLinear": _translate_quantize,
    "Gather": _translate_gather,
    "GatherElements": _translate_gather_elements,
    "GatherND": _translate_gather_nd,
    "ScatterElements": _translate_scatter,
    "RoiAlign": _translate_roi_align,
    "MaxRoiPool": _translate_roi_pool,
    "RandomNormalLike": functools.partial(_translate_random, "torch.randn"),
    "RandomUniformLike": functools.partial(_translate_random, "torch.rand"),
    "Multinomial": _translate_multinomial,
}
