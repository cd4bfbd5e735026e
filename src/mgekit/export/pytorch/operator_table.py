"""The PyTorch expression for each node type. It may call the functions in `helpers.txt`."""

import re
import textwrap
from collections.abc import Sequence

import numpy as np

from mgekit.errors import UnsupportedError
from mgekit.export.pytorch import layer_translators, shape_arithmetic
from mgekit.export.pytorch.translator import (
    NodeTranslator,
    ScalarList,
    Statement,
    Translator,
    format_literal,
)
from mgekit.onnx_ir.nodes import Graph, Node, Value
from mgekit.onnx_ir.rewrite import get_subgraphs

_TORCH_FUNCTIONS = [
    "Abs",
    "Acos",
    "Acosh",
    "Asin",
    "Asinh",
    "Atan",
    "Atanh",
    "Ceil",
    "Cos",
    "Cosh",
    "Erf",
    "Exp",
    "Floor",
    "IsNaN",
    "Log",
    "Reciprocal",
    "Round",
    "Sigmoid",
    "Sign",
    "Sin",
    "Sinh",
    "Sqrt",
    "Tan",
    "Tanh",
]
#: A positional field is that input as a tensor, and a named field is that attribute.
_TEMPLATES = {
    **{name: f"torch.{name.lower()}({{0}})" for name in _TORCH_FUNCTIONS},
    **{name: f"F.{name.lower()}({{0}})" for name in ("Relu", "Gelu", "HardSwish", "Softplus")},
    "Neg": "-{0}",
    "Not": "~{0}",
    "Identity": "{0}",
    "IsInf": "torch.isinf({0})",
    "MatMul": "{0} @ {1}",
    "Softmax": "{0}.softmax({axis})",
    "LeakyRelu": "F.leaky_relu({0}, {alpha})",
    "PRelu": "torch.where({0} < 0, {0} * {1}, {0})",
    "GlobalAveragePool": "F.adaptive_avg_pool2d({0}, 1)",
    "GlobalMaxPool": "F.adaptive_max_pool2d({0}, 1)",
    "LRN": "F.local_response_norm({0}, {size}, {alpha}, {beta}, {bias})",
    "GridSample": "F.grid_sample({0}, {1}, padding_mode={padding_mode}, align_corners=False)",
    "RoiAlign": "roi_align({0}, {1}, {2}, {output_height}, {output_width}, {sampling_ratio})",
    "MaxRoiPool": "roi_pool({0}, {1}, *{pooled_shape}, {spatial_scale})",
    "GatherElements": "gather({0}, {1}, {axis})",
    "GatherND": "{0}[{1}.unbind(-1)]",
    "ScatterElements": "scatter({0}, {1}, {2}, {axis}, {reduction})",
    "NonZero": "{0}.nonzero().T",
    "RandomNormalLike": "torch.randn_like({0}, dtype=torch.{dtype})",
    "RandomUniformLike": "torch.rand_like({0}, dtype=torch.{dtype})",
    "Multinomial": "{0}.softmax(-1).multinomial({sample_size}, replacement=True).int()",
}
_OPERATOR_SYMBOLS = {
    "Add": "+",
    "Sub": "-",
    "Mul": "*",
    "FloorDiv": "//",
    "Pow": "**",
    "Equal": "==",
    "Less": "<",
    "LessOrEqual": "<=",
    "Greater": ">",
    "GreaterOrEqual": ">=",
    "And": "&",
    "Or": "|",
    "Xor": "^",
}
_REDUCTIONS = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "amax", "ReduceMin": "amin"}
_CASTS = {
    "float32": "float",
    "float64": "double",
    "float16": "half",
    "int32": "int",
    "int64": "long",
}
#: A slice bound of at least this magnitude means unbounded.
_UNBOUNDED = 2**31 - 1


def check_nodes(nodes: Sequence[Node]) -> None:
    """Raise `UnsupportedError` for a node without an entry, so that its operator is decomposed."""
    for node in nodes:
        if node.op_type not in OPERATOR_TABLE:
            raise UnsupportedError(f"PyTorch has no counterpart of ONNX's {node.op_type}")
        if name := _find_unsupported_attribute(node):
            raise UnsupportedError(
                f"PyTorch has no counterpart of {node.op_type} with {name}={node.attributes[name]}"
            )
        for body in get_subgraphs(node):
            check_nodes(body.nodes)


def _find_unsupported_attribute(node: Node) -> str | None:
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        return "axis" if "axis" in node.attributes else None
    if set(node.attributes.get("activations", ())) - {"Tanh", "Relu"}:
        return "activations"
    return "batch_dims" if node.attributes.get("batch_dims") else None


def _translate_by_template(t: Translator, node: Node, *inputs: Value) -> str:
    attributes = {"axis": "0", "padding_mode": "'zeros'", "reduction": "None"}
    for name, value in node.attributes.items():
        if isinstance(value, float | int | np.number):
            attributes[name] = format_literal(
                np.float32(value) if isinstance(value, float) else value
            )
        else:
            attributes[name] = repr(value if isinstance(value, str) else tuple(map(int, value)))
    template: str = node.attributes.get("text") or _TEMPLATES[node.op_type]
    return template.format(
        *map(t.format_tensor, inputs), **attributes | {"dtype": node.outputs[0].dtype}
    )


def _translate_binary(t: Translator, node: Node, a: Value, b: Value) -> str:
    return f" {_OPERATOR_SYMBOLS[node.op_type]} ".join(t.format_operands(a, b))


def _translate_div(t: Translator, node: Node, a: Value, b: Value) -> str:
    x, y = t.format_operands(a, b)
    if "float" not in a.dtype:
        return f"torch.div({x}, {y}, rounding_mode='trunc')"
    # `scalar / tensor` multiplies by the reciprocal, which rounds twice.
    return f"{x} / {y}" if x in (t.format_tensor(a), "(1.0)") else f"torch.div({x}, {y})"


def _translate_mod(t: Translator, node: Node, a: Value, b: Value) -> str:
    name = "fmod" if node.attributes.get("fmod") else "remainder"
    return f"torch.{name}({t.format_tensor(a)}, {t.format_scalar(b, a) or t.format_tensor(b)})"


def _translate_min_max(t: Translator, node: Node, a: Value, b: Value) -> str:
    is_max = node.op_type == "Max"
    for x, y in ((a, b), (b, a)):
        if bound := t.format_scalar(y, x):
            return f"{t.format_tensor(x)}.clamp({'min' if is_max else 'max'}={bound})"
    return f"torch.{'maximum' if is_max else 'minimum'}({t.format_tensor(a)}, {t.format_tensor(b)})"


def _translate_clip(t: Translator, node: Node, x: Value, *bounds: Value | None) -> str:
    low, high = (t.format_item(bound) if bound else "None" for bound in (*bounds, None)[:2])
    is_relu6 = (low, high) == ("0.0", "6.0")
    return (
        f"F.relu6({t.format_tensor(x)})"
        if is_relu6
        else f"{t.format_tensor(x)}.clamp({low}, {high})"
    )


def _translate_hard_sigmoid(t: Translator, node: Node, x: Value) -> str:
    slope, offset = (
        format_literal(np.float32(node.attributes[name])) for name in ("alpha", "beta")
    )
    if (slope, offset) == (format_literal(np.float32(1 / 6)), "0.5"):
        return f"F.hardsigmoid({t.format_tensor(x)})"
    return f"({t.format_tensor(x)} * {slope} + {offset}).clamp(0, 1)"


def _translate_where(t: Translator, node: Node, mask: Value, a: Value, b: Value) -> str:
    second = t.format_scalar(b, a, mask)
    first = None if second else t.format_scalar(a, b, mask)
    operands = t.format_tensor(mask), first or t.format_tensor(a), second or t.format_tensor(b)
    return f"torch.where({', '.join(operands)})"


def _translate_cast(t: Translator, node: Node, x: Value) -> str:
    dtype = node.outputs[0].dtype
    return t.format_tensor(x) + (
        f".{_CASTS[dtype]}()" if dtype in _CASTS else f".to(torch.{dtype})"
    )


def _translate_transpose(t: Translator, node: Node, x: Value) -> str:
    order = [int(axis) for axis in node.attributes["perm"]]
    moved = [axis for axis, source in enumerate(order) if axis != source]
    name, axes = ("transpose", moved) if len(moved) == 2 else ("permute", order)
    return f"{t.format_tensor(x)}.{name}({', '.join(map(str, axes))})"


def _translate_gemm(t: Translator, node: Node, a: Value, b: Value, c: Value | None = None) -> str:
    x, y = (
        t.format_tensor(v) + ".T" * node.attributes.get(f"trans{n}", 0)
        for v, n in zip((a, b), "AB")
    )
    return f"{x} @ {y}" + (f" + {t.format_tensor(c)}" if c else "")


def _get_axes(axes: Value) -> list[int]:
    assert axes.array is not None
    return [int(axis) for axis in axes.array.reshape(-1)]


def _format_dtype_argument(x: Value) -> str:
    """Format a `dtype` argument for int32, which PyTorch would otherwise sum as int64."""
    return f", dtype=torch.{x.dtype}" if x.dtype == "int32" else ""


def _translate_reduction(t: Translator, node: Node, x: Value, axes: Value | None = None) -> str:
    expression, keepdim = t.format_tensor(x), ", keepdim=True" * node.attributes.get("keepdims", 1)
    if axes is None:
        method = node.op_type.removeprefix("Reduce").lower()
        total = f"{expression}.{method}({_format_dtype_argument(x)[2:]})"
        return f"{total}.reshape([1] * {expression}.ndim)" if keepdim else total
    axis_list = _get_axes(axes)
    if node.op_type == "ReduceProd":
        order = sorted(axis_list, reverse=min(axis_list) >= 0)
        return expression + "".join(
            f".prod({axis}{keepdim}{_format_dtype_argument(x)})" for axis in order
        )
    name = "abs().sum" if node.op_type == "ReduceL1" else _REDUCTIONS[node.op_type]
    dtype = _format_dtype_argument(x) if name.endswith("sum") else ""
    dim = axis_list[0] if len(axis_list) == 1 else tuple(axis_list)
    return f"{expression}.{name}({dim}{keepdim}{dtype})"


def _translate_arg_reduction(t: Translator, node: Node, x: Value) -> str:
    expression, axis = t.format_tensor(x), node.attributes.get("axis", 0)
    call = f"{node.op_type.lower()}({axis}{', keepdim=True' * node.attributes.get('keepdims', 1)})"
    if node.attributes.get("select_last_index"):
        return f"{expression}.shape[{axis}] - 1 - {expression}.flip({axis}).{call}"
    return f"{expression}.{call}"


def _translate_cumsum(t: Translator, node: Node, x: Value, axis: Value) -> str:
    exclusive, reverse = (bool(node.attributes.get(name)) for name in ("exclusive", "reverse"))
    if exclusive or reverse:
        return f"cumsum({t.format_tensor(x)}, {t.format_item(axis)}, {exclusive=}, {reverse=})"
    return f"{t.format_tensor(x)}.cumsum({t.format_item(axis)}{_format_dtype_argument(x)})"


def _translate_top_k(t: Translator, node: Node, x: Value, count: Value) -> str:
    axis, largest = node.attributes.get("axis", -1), bool(node.attributes.get("largest", 1))
    return f"top_k({t.format_tensor(x)}, {t.format_item(count)}, {axis}, {largest=})"


def _translate_view(t: Translator, node: Node, x: Value, operand: Value) -> str | None:
    op_type, expression = node.op_type, t.format_tensor(x)
    scalars = t.get_scalars(operand)
    if op_type == "Reshape" and not scalars:
        if node.attributes.get("allowzero"):
            return f"{expression}.reshape({t.format_tensor(operand)}.tolist())"
        return f"reshape({expression}, {t.format_tensor(operand)}.tolist())"
    assert scalars is not None
    items = scalars.items
    if op_type == "Reshape" and not node.attributes.get("allowzero"):  # a 0 copies that dimension
        items = [f"{expression}.shape[{axis}]" if n == "0" else n for axis, n in enumerate(items)]
    if x in t.weights and operand.array is not None and items == scalars.items:
        view = {"Reshape": np.reshape, "Squeeze": np.squeeze, "Unsqueeze": np.expand_dims}[op_type]
        array = view(t.weights[x].array, tuple(_get_axes(operand)))  # type: ignore[operator]
        t.weights[node.outputs[0]] = t.weights[x]._replace(array=array)
        return None
    if op_type == "Unsqueeze":
        order = sorted(_get_axes(operand), key=lambda axis: (axis < 0, abs(axis)))
        return expression + "".join(f".unsqueeze({axis})" for axis in order)
    return f"{expression}.{op_type.lower()}({', '.join(items) or '()'})"


def _format_subscript(expression: str, parts: dict[int, str]) -> str:
    """`parts` maps an axis, which may be negative, to its index expression."""
    front = [parts.get(axis, ":") for axis in range(max(parts, default=-1) + 1)]
    back = [parts.get(axis, ":") for axis in range(min(parts, default=0), 0)]
    return (
        f"{expression}[{', '.join([*front, *(['...', *back] if back else [])])}]"
        if parts
        else expression
    )


def _translate_gather(t: Translator, node: Node, x: Value, index: Value) -> str:
    axis, scalars = node.attributes.get("axis", 0), t.get_scalars(index)
    if axis == 0 and (layer := layer_translators.translate_embedding(t, x, index)):
        return layer
    return _format_subscript(
        t.format_tensor(x),
        {axis: t.format_item(index) if scalars and scalars.is_scalar else t.format_tensor(index)},
    )


def _translate_slice(
    t: Translator, node: Node, x: Value, starts: Value, ends: Value, *rest: Value
) -> str:
    axes, expression, parts = _get_axes(rest[0]), t.format_tensor(x), {}

    def format_bounds(value: Value | None) -> list[str]:
        if value is None:
            return ["1"] * len(axes)
        scalars = t.get_scalars(value)
        return (
            scalars.items
            if scalars
            else [f"{t.format_tensor(value)}[{i}].item()" for i in range(len(axes))]
        )

    for axis, start, end, step in zip(axes, *map(format_bounds, (starts, ends, (*rest, None)[1]))):
        is_unbounded = re.fullmatch(r"-?\d+", end) and abs(int(end)) >= _UNBOUNDED
        if step.isdecimal():
            end = "" if is_unbounded and int(end) > 0 else end
            parts[axis] = (
                f"{'' if start == '0' else start}:{end}{'' if step == '1' else ':' + step}"
            )
        elif start == step == "-1" and is_unbounded and int(end) < 0:
            expression = f"{expression}.flip({axis})"
        else:
            expression = f"slice_along({expression}, {axis}, {start}, {end}, {step})"
    return _format_subscript(expression, parts)


def _translate_expand(t: Translator, node: Node, x: Value, shape: Value) -> str:
    expression, dims = t.format_tensor(x), node.outputs[0].dims
    if dims and all(isinstance(dim, int) for dim in dims):
        return f"{expression}.expand({', '.join(map(str, dims))})"
    target_shape = f"torch.broadcast_shapes({expression}.shape, [{t.format_items(shape)}])"
    return f"{expression}.expand({target_shape})"


def _translate_constant_of_shape(t: Translator, node: Node, shape: Value) -> str:
    value, dtype = format_literal(node.attributes.get("value", 0)), node.outputs[0].dtype
    return f"torch.full([{t.format_items(shape)}], {value}, dtype=torch.{dtype}, device=$device)"


def _translate_range(t: Translator, node: Node, *bounds: Value) -> str:
    dtype = node.outputs[0].dtype
    arguments = ", ".join(map(t.format_item, bounds))
    return f"torch.arange({arguments}, dtype=torch.{dtype}, device=$device)"


def _translate_split(t: Translator, node: Node, x: Value, lengths: Value) -> str:
    expression = (
        f"{t.format_tensor(x)}.split([{t.format_items(lengths)}], {node.attributes.get('axis', 0)})"
    )
    return expression if node.outputs[1:] else f"{expression}[0]"


def _translate_concat(t: Translator, node: Node, *parts: Value) -> str:
    return f"torch.cat([{', '.join(map(t.format_tensor, parts))}], {node.attributes['axis']})"


def _translate_qdq(
    t: Translator, node: Node, x: Value, scale: Value, zero_point: Value | None
) -> str:
    scale_expression, zero_expression = (
        t.format_scalar(scale) or t.format_tensor(scale),
        t.format_item(zero_point) if zero_point else 0,
    )
    if node.op_type == "DequantizeLinear":
        return f"dequantize({t.format_tensor(x)}, {scale_expression}, {zero_expression})"
    dtype = f"torch.{node.outputs[0].dtype}"
    return f"quantize({t.format_tensor(x)}, {scale_expression}, {zero_expression}, {dtype})"


def _translate_nms(t: Translator, node: Node, boxes: Value, scores: Value, *limits: Value) -> str:
    arguments = t.format_tensor(boxes), t.format_tensor(scores), *map(t.format_item, limits)
    return f"nms({', '.join(arguments)})"


def _indent_statements(lines: Sequence[Statement], *last: str) -> str:
    return textwrap.indent("\n".join([*(line.text for line in lines), *last]), "    ")


def _translate_if(t: Translator, node: Node, condition: Value) -> None:
    targets, body_variables, blocks = t.define_variables(node.outputs), [], []
    for name in ("then_branch", "else_branch"):
        lines, results = t.translate_block(node.attributes[name])
        body_variables += [target for line in lines for target in line.targets]
        blocks.append(_indent_statements(lines, f"{', '.join(targets)} = {', '.join(results)}"))
    source_code = f"if {t.format_item(condition)}:\n{blocks[0]}\nelse:\n{blocks[1]}"
    t.lines.append(Statement([*targets, *body_variables], source_code, is_block=True))


def _translate_loop(
    t: Translator, node: Node, trip_count: Value | None, _: Value, *starts: Value
) -> None:
    """Every loop that the emitter produces runs at least one iteration."""
    body: Graph = node.attributes["body"]
    iteration, input_condition, *carried = body.inputs
    counter, targets = t.create_variable(is_scalar=True), t.define_variables(node.outputs)
    states, scan_outputs = targets[: len(starts)], targets[len(starts) :]
    t.scalars.update(
        {iteration: ScalarList([counter], True), input_condition: ScalarList(["True"], True)}
    )
    t.variables.update(zip(carried, states))
    condition = body.outputs[0]
    sources = [
        x.inputs[0] for x in body.nodes if x.op_type == "Identity" and condition in x.outputs
    ]
    can_exit_early = not any(
        x is input_condition or (x and np.all(x.array)) for x in (condition, *sources)
    )
    lines, results = t.translate_block(Graph([], body.outputs[not can_exit_early :], body.nodes))
    condition_variables = [t.create_variable()] if can_exit_early else []
    count = len(condition_variables) + len(states)
    last = [
        f"{scan_output}.append({result})"
        for scan_output, result in zip(scan_outputs, results[count:])
    ]
    last += (
        [f"{', '.join(condition_variables + states)} = {', '.join(results[:count])}"]
        if count
        else []
    )
    last += [f"if not {name}:\n    break" for name in condition_variables]
    source_lines = [
        *(f"{state} = {t.format_tensor(start)}" for state, start in zip(states, starts)),
        *(f"{scan_output} = []" for scan_output in scan_outputs),
        f"for {counter} in range({t.format_item(trip_count)}):"
        if trip_count
        else f"for {counter} in itertools.count():",
        _indent_statements(lines, *last),
        *(f"{scan_output} = torch.stack({scan_output})" for scan_output in scan_outputs),
    ]
    body_variables = [target for line in lines for target in line.targets]
    t.lines.append(
        Statement(
            [*targets, counter, *condition_variables, *body_variables],
            "\n".join(source_lines),
            is_block=True,
        )
    )


_ENTRIES: dict[str, NodeTranslator] = {
    **dict.fromkeys([*_TEMPLATES, "Call"], _translate_by_template),
    **dict.fromkeys(_OPERATOR_SYMBOLS, _translate_binary),
    **dict.fromkeys([*_REDUCTIONS, "ReduceProd", "ReduceL1"], _translate_reduction),
    **dict.fromkeys(["Reshape", "Squeeze", "Unsqueeze"], _translate_view),
    **dict.fromkeys(["Max", "Min"], _translate_min_max),
    **dict.fromkeys(["ArgMax", "ArgMin"], _translate_arg_reduction),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], _translate_qdq),
    **layer_translators.LAYER_TRANSLATORS,
    "Div": _translate_div,
    "Mod": _translate_mod,
    "Clip": _translate_clip,
    "HardSigmoid": _translate_hard_sigmoid,
    "Where": _translate_where,
    "Cast": _translate_cast,
    "Transpose": _translate_transpose,
    "Gemm": _translate_gemm,
    "CumSum": _translate_cumsum,
    "TopK": _translate_top_k,
    "Gather": _translate_gather,
    "Slice": _translate_slice,
    "Expand": _translate_expand,
    "ConstantOfShape": _translate_constant_of_shape,
    "Range": _translate_range,
    "Split": _translate_split,
    "Concat": _translate_concat,
    "Shape": shape_arithmetic.translate_shape,
    "Size": lambda t, node, x: ScalarList([t.assign_scalar(f"{t.format_tensor(x)}.numel()")], True),
    "NonMaxSuppression": _translate_nms,
    "If": _translate_if,
    "Loop": _translate_loop,
}
OPERATOR_TABLE = {
    op_type: shape_arithmetic.add_scalar_path(op_type, entry) for op_type, entry in _ENTRIES.items()
}
