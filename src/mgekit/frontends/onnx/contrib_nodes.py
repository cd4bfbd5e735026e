"""Expansion of ONNX Runtime's quantized operators, in its own domain, into standard nodes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx

from mgekit.errors import GraphError

CONTRIB_DOMAIN = "com.microsoft"
#: Each is the operator without the prefix, between DequantizeLinear and QuantizeLinear.
_QLINEAR_OP_TYPES = (
    "QLinearAdd",
    "QLinearAveragePool",
    "QLinearConcat",
    "QLinearGlobalAveragePool",
    "QLinearLeakyRelu",
    "QLinearMul",
    "QLinearSigmoid",
    "QLinearSoftmax",
    "QLinearWhere",
)


class _Expansion:
    """The standard nodes that replace `node`. An omitted input is an empty name."""

    def __init__(self, node: onnx.NodeProto) -> None:
        self.node = node
        self.nodes: list[onnx.NodeProto] = []
        self.attributes = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}

    def get_inputs(self, count: int) -> list[str]:
        return [*self.node.input, *[""] * count][:count]

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        output = f"{self.node.output[0]}/{op_type}:{len(self.nodes)}"
        node = onnx.helper.make_node(op_type, inputs, [output], self.node.name, **attributes)
        self.nodes.append(node)
        return output


def _expand_qlinear(g: _Expansion) -> None:
    op_type = g.node.op_type.removeprefix("QLinear")
    # The inputs are (tensor, scale, zero point) for each operand, and then those of the output.
    names, operands = list(g.node.input), []
    if op_type == "Concat":
        names = names[2:] + names[:2]
    elif op_type == "Where":
        operands.append(names.pop(0))
    while len(names) > 2:
        operands.append(g.add_node("DequantizeLinear", *names[:3]))
        del names[:3]
    g.attributes.pop("opset", None)  # QLinearSoftmax repeats that of the model
    is_channels_last = g.attributes.pop("channels_last", 0)
    rank = 2 + len(g.attributes.get("kernel_shape", (1, 1)))
    if is_channels_last:
        operands = [g.add_node("Transpose", *operands, perm=[0, rank - 1, *range(1, rank - 1)])]
    y = g.add_node(op_type, *operands, **g.attributes)
    if is_channels_last:
        y = g.add_node("Transpose", y, perm=[0, *range(2, rank), 1])
    g.add_node("QuantizeLinear", y, *names)


def _expand_qgemm(g: _Expansion) -> None:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, bias, scale, zero_point = g.get_inputs(9)
    channel_axis = 0 if g.attributes.get("transB") else 1
    operands = [
        g.add_node("DequantizeLinear", x, x_scale, x_zero),
        g.add_node("DequantizeLinear", weight, weight_scale, weight_zero, axis=channel_axis),
    ]
    if bias:  # it is added to the accumulator, so alpha scales it too
        bias = g.add_node("Cast", bias, to=onnx.TensorProto.FLOAT)
        operands.append(g.add_node("Mul", bias, g.add_node("Mul", x_scale, weight_scale)))
    y = g.add_node("Gemm", *operands, **g.attributes, beta=g.attributes.get("alpha", 1.0))
    if scale:
        g.add_node("QuantizeLinear", y, scale, zero_point)


def _expand_integer_matmul(g: _Expansion) -> None:
    if g.node.op_type == "DynamicQuantizeMatMul":
        source, weight, weight_scale, weight_zero, bias = g.get_inputs(5)
        x = g.add_node("DynamicQuantizeLinear", source)
        x_scale, x_zero = f"{x}/scale", f"{x}/zero_point"
        g.nodes[-1].output.extend([x_scale, x_zero])
    else:
        x, weight, x_scale, weight_scale, x_zero, weight_zero, bias = g.get_inputs(7)
    sums = g.add_node("MatMulInteger", x, weight, x_zero, weight_zero)
    sums = g.add_node("Cast", sums, to=onnx.TensorProto.FLOAT)
    y = g.add_node("Mul", sums, g.add_node("Mul", x_scale, weight_scale))
    if bias:
        g.add_node("Add", y, bias)


def _copy_to_default_domain(g: _Expansion) -> None:
    g.add_node(g.node.op_type, *g.node.input, **g.attributes)


#: By operator, a function whose last node produces its output.
EXPANSIONS: dict[str, Callable[[_Expansion], None]] = {
    **dict.fromkeys(_QLINEAR_OP_TYPES, _expand_qlinear),
    **dict.fromkeys(["DynamicQuantizeMatMul", "MatMulIntegerToFloat"], _expand_integer_matmul),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], _copy_to_default_domain),
    "QGemm": _expand_qgemm,
}


def expand_contrib_nodes(nodes: Sequence[onnx.NodeProto], opset: int) -> Iterator[onnx.NodeProto]:
    """Yield `nodes`, with each one that `EXPANSIONS` has replaced by nodes of `opset`."""
    for node in nodes:
        if node.domain != CONTRIB_DOMAIN or node.op_type not in EXPANSIONS or not node.output:
            yield node
            continue
        expansion = _Expansion(node)
        try:
            EXPANSIONS[node.op_type](expansion)
        except (IndexError, TypeError, ValueError) as error:
            name = node.name or node.output[0]
            raise GraphError(f"the {node.op_type} node {name!r} is invalid: {error}") from None
        expansion.nodes[-1].output[0] = node.output[0]
        for new_node in expansion.nodes:
            if opset < 13 and new_node.op_type.endswith("uantizeLinear"):
                del new_node.attribute[:]  # these opsets have no `axis`
            yield new_node
