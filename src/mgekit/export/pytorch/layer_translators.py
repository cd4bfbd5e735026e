"""Layer nodes: each becomes an `nn` module if its weights' keys match one, or else a call."""

from collections.abc import Sequence

import numpy as np

from mgekit.export.pytorch.translator import Argument, NodeTranslator, Translator, format_literal
from mgekit.onnx_ir.nodes import Node, Value


def _format_int_or_tuple(values: Sequence[int]) -> str:
    return str(int(values[0])) if len(set(values)) == 1 else str(tuple(map(int, values)))


def _format_keywords(arguments: Sequence[Argument]) -> str:
    return "".join(
        f", {name}={expression}" for name, expression, default in arguments if expression != default
    )


def _format_pad(x: str, pads: Sequence[int], value: str = "0") -> str:
    """ONNX lists all starts and then all ends. PyTorch lists pairs, from the last axis."""
    half = len(pads) // 2
    pairs = [int(pads[axis + side]) for axis in reversed(range(half)) for side in (0, half)]
    while pairs[-2:] == [0, 0] and pairs[2:]:
        del pairs[-2:]
    return f"F.pad({x}, {tuple(pairs)}{_format_keywords([Argument('value', value, '0')])})"


def _translate_pad(
    t: Translator, node: Node, x: Value, pads: Value, value: Value | None = None
) -> str:
    mode, fill = node.attributes.get("mode", "constant"), t.format_item(value) if value else "0"
    if mode == "constant" and pads.array is not None:
        return _format_pad(t.format_tensor(x), pads.array.tolist(), fill)
    return f"pad({t.format_tensor(x)}, [{t.format_items(pads)}], {mode!r}, {fill})"


def _build_window_arguments(node: Node, x: str) -> tuple[str, list[Argument]]:
    """Return the input, padded if the padding is asymmetric, and the convolution's arguments."""
    get, rank = node.attributes.get, len(node.attributes["kernel_shape"])
    pads = list(get("pads", [0] * 2 * rank))
    if pads[:rank] != pads[rank:]:
        x, pads = _format_pad(x, pads), [0] * rank
    return x, [
        Argument("stride", _format_int_or_tuple(get("strides", [1])), "1"),
        Argument("padding", _format_int_or_tuple(pads[:rank]), "0"),
        Argument("output_padding", _format_int_or_tuple(get("output_padding", [0])), "0"),
        Argument("dilation", _format_int_or_tuple(get("dilations", [1])), "1"),
        Argument("groups", str(int(get("group", 1))), "1"),
    ]


def _translate_conv(
    t: Translator, node: Node, x: Value, w: Value, bias: Value | None = None
) -> str:
    kernel, is_transposed = node.attributes["kernel_shape"], node.op_type == "ConvTranspose"
    expression, arguments = _build_window_arguments(node, t.format_tensor(x))
    if shape := t.get_weight_shape(w):
        channels = [shape[1] * node.attributes.get("group", 1), shape[0]][:: 1 - 2 * is_transposed]
        channel_arguments = map(Argument, ("in_channels", "out_channels"), map(str, channels))
        layer_arguments = [
            *channel_arguments,
            Argument("kernel_size", _format_int_or_tuple(kernel)),
            *arguments,
            Argument("bias", str(bias is not None), "True"),
        ]
        callee = f"nn.{node.op_type}{len(kernel)}d"
        if layer := t.define_layer(callee, layer_arguments, weight=w, bias=bias):
            return f"{layer}({expression})"
    operands = ", ".join(
        [expression, *(t.format_tensor(operand) for operand in (w, bias) if operand)]
    )
    function = f"F.conv{'_transpose' * is_transposed}{len(kernel)}d"
    return f"{function}({operands}{_format_keywords(arguments)})"


def _subtract_zero_point(t: Translator, x: Value, zero_point: Value | None) -> str:
    return f"({t.format_tensor(x)}.int() - {t.format_item(zero_point) if zero_point else 0})"


def _translate_conv_integer(
    t: Translator, node: Node, x: Value, w: Value, *zero_points: Value
) -> str:
    expression, arguments = _build_window_arguments(
        node, _subtract_zero_point(t, x, zero_points[0])
    )
    filters, rank = _subtract_zero_point(t, w, zero_points[1]), len(node.attributes["kernel_shape"])
    return f"multiply_integers(F.conv{rank}d, {expression}, {filters}{_format_keywords(arguments)})"


def _translate_matmul_integer(
    t: Translator, node: Node, a: Value, b: Value, *zero_points: Value
) -> str:
    left, right = (_subtract_zero_point(t, *pair) for pair in zip((a, b), zero_points))
    return f"multiply_integers(torch.matmul, {left}, {right})"


def _translate_pool(t: Translator, node: Node, x: Value) -> str:
    kernel, is_max = node.attributes["kernel_shape"], node.op_type == "MaxPool"
    pads = node.attributes.get("pads", [0] * 2 * len(kernel))
    counts_padding = bool(is_max or node.attributes.get("count_include_pad") or not any(pads))
    is_float = "float" in x.dtype
    expression = t.format_tensor(x) + ("" if is_float else ".float()")
    name = f"F.{'max' if is_max else 'avg'}_pool{len(kernel)}d"
    strides = _format_int_or_tuple(node.attributes.get("strides", [1]))
    kernel_size = _format_int_or_tuple(kernel)
    window = kernel_size + _format_keywords([Argument("stride", strides, kernel_size)])
    if all(2 * width <= size for width, size in zip(pads, kernel)):
        padding = Argument("padding", _format_int_or_tuple(pads[: len(kernel)]), "0")
        counting = Argument("count_include_pad", str(counts_padding), "True")
        result = f"{name}({expression}, {window}{_format_keywords([padding, counting])})"
    else:  # PyTorch pads by at most half the kernel
        result = (
            f"{name}({_format_pad(expression, pads, '-torch.inf' if is_max else '0')}, {window})"
        )
        if not counts_padding:
            result += f" / {name}({_format_pad(f'torch.ones_like({expression})', pads)}, {window})"
    return result if is_float else f"{result}.to(torch.{x.dtype})"


def _translate_linear(
    t: Translator, node: Node, x: Value, w: Value, bias: Value | None = None
) -> str:
    feature_arguments = map(
        Argument, ("in_features", "out_features"), map(str, t.get_weight_shape(w)[::-1])
    )
    arguments = [*feature_arguments, Argument("bias", str(bias is not None), "True")]
    if layer := t.define_layer("nn.Linear", arguments, weight=w, bias=bias):
        return f"{layer}({t.format_tensor(x)})"
    return f"F.linear({', '.join(t.format_tensor(operand) for operand in (x, w, bias) if operand)})"


def translate_embedding(t: Translator, table: Value, index: Value) -> str | None:
    shape = t.get_weight_shape(table)
    if len(shape) != 2 or index.array is not None or index in t.scalars:
        return None
    dim_arguments = map(Argument, ("num_embeddings", "embedding_dim"), map(str, shape))
    layer = t.define_layer("nn.Embedding", list(dim_arguments), weight=table)
    return layer and f"{layer}({t.format_tensor(index)})"


def _drop_neutral_affine(
    weight: Value | None, bias: Value | None
) -> tuple[Value | None, Value | None]:
    """Replace a weight of constant ones and a bias of constant zeros by None."""

    def drop_if_neutral(value: Value | None, neutral: int) -> Value | None:
        return None if value is None or np.all(value.array == neutral) else value

    return drop_if_neutral(weight, 1), drop_if_neutral(bias, 0)


def _build_eps_argument(node: Node) -> Argument:
    value = node.attributes.get("eps", node.attributes.get("epsilon", 1e-5))
    return Argument("eps", format_literal(np.float32(value)), "1e-05")


def _translate_batch_norm(t: Translator, node: Node, x: Value, *weights: Value) -> str:
    (scale, bias), (mean, variance) = _drop_neutral_affine(*weights[:2]), weights[2:]
    momentum = Argument("momentum", f"{node.attributes['momentum']:.6g}", "0.1")
    has_statistics = mean in t.weights and variance in t.weights
    is_frozen = node.attributes["momentum"] == 0
    if has_statistics and not is_frozen and (scale is None) == (bias is None):
        count, affine = (
            str(t.get_weight_shape(mean)[0]),
            Argument("affine", str(bias is not None), "True"),
        )
        arguments = [Argument("num_features", count), _build_eps_argument(node), momentum, affine]
        parts = {"weight": scale, "bias": bias, "running_mean": mean, "running_var": variance}
        if layer := t.define_layer("nn.BatchNorm2d", arguments, **parts):
            return f"{layer}({t.format_tensor(x)})"
    for value in weights if is_frozen else (mean, variance):
        if value in t.weights:
            t.mark_as_buffer(value)
    is_trained = has_statistics and not is_frozen
    operands = ", ".join(map(t.format_tensor, (x, mean, variance, scale, bias)))
    training = Argument("training", "self.training" if is_trained else "False", "False")
    keywords = _format_keywords([training, momentum, _build_eps_argument(node)])
    return f"F.batch_norm({operands}{keywords})"


def _translate_layer_norm(
    t: Translator, node: Node, x: Value, w: Value, b: Value | None = None
) -> str:
    (scale, bias), rank = _drop_neutral_affine(w, b), -node.attributes["axis"]
    if scale and len(t.get_weight_shape(scale)) == rank:
        shape = t.get_weight_shape(scale)
        shape_argument = Argument("normalized_shape", str(shape[0] if rank == 1 else shape))
        arguments = [
            shape_argument,
            _build_eps_argument(node),
            Argument("bias", str(bias is not None), "True"),
        ]
        if layer := t.define_layer("nn.LayerNorm", arguments, weight=scale, bias=bias):
            return f"{layer}({t.format_tensor(x)})"
    data, keywords = t.format_tensor(x), _format_keywords([_build_eps_argument(node)])
    expression = f"F.layer_norm({data}, {data}.shape[-{rank}:]{keywords})"
    return (
        expression
        + (f" * {t.format_tensor(scale)}" if scale else "")
        + (f" + {t.format_tensor(bias)}" if bias else "")
    )


def _translate_group_norm(t: Translator, node: Node, x: Value, *weights: Value) -> str:
    scale, bias = _drop_neutral_affine(*weights) if weights else (None, None)
    groups = node.attributes.get("groups")  # None for an InstanceNorm
    if scale and bias and t.get_weight_shape(scale):
        channels = Argument("num_channels", str(t.get_weight_shape(scale)[0]))
        arguments = [
            Argument("num_groups", str(groups or channels.text)),
            channels,
            _build_eps_argument(node),
        ]
        if layer := t.define_layer("nn.GroupNorm", arguments, weight=scale, bias=bias):
            return f"{layer}({t.format_tensor(x)})"
    affine_arguments = [
        Argument("weight", t.format_tensor(scale), "None"),
        Argument("bias", t.format_tensor(bias), "None"),
    ]
    count = groups or f"{t.format_tensor(x)}.shape[1]"
    keywords = _format_keywords([*affine_arguments, _build_eps_argument(node)])
    return f"F.group_norm({t.format_tensor(x)}, {count}{keywords})"


def _translate_recurrent(t: Translator, node: Node, *inputs: Value | None) -> str:
    x, w, r, bias, _, *states = map(t.format_tensor, inputs)
    activation = node.attributes.get("activations", ["Tanh"])[0].lower()
    function_name = "lstm" if node.op_type == "LSTM" else f"rnn_{activation}"
    return f"run_recurrent(torch.{function_name}, {', '.join([x, w, r, bias, *states])})"


def _translate_resize(t: Translator, node: Node, x: Value, _: None, *operands: Value | None) -> str:
    scales, sizes = (*operands, None)[:2]
    target = scales or sizes
    assert target is not None
    scalars = t.get_scalars(target)
    size = (
        f"({', '.join(scalars.items[2:])},)"
        if scalars
        else f"{t.format_tensor(target)}.tolist()[2:]"
    )
    rank = len(scalars.items) if scalars else 4
    mode = {"cubic": "bicubic", "linear": ("linear", "bilinear", "trilinear")[rank - 3]}
    is_aligned = node.attributes.get("coordinate_transformation_mode") == "align_corners"
    arguments = [
        Argument("scale_factor" if scales else "size", size),
        Argument("mode", repr(mode.get(node.attributes["mode"], "nearest"))),
        Argument("align_corners", str(is_aligned), "False"),
    ]
    is_converted = x.dtype not in ("float32", "float64")
    data = t.format_tensor(x) + ".float()" * is_converted
    if node.attributes["mode"] != "nearest" or _has_pytorch_nearest_indices(x, node, bool(scales)):
        expression = f"F.interpolate({data}{_format_keywords(arguments)})"
    else:
        size = size if sizes else str(tuple((node.outputs[0].dims or ())[2:]))
        expression = f"resize_nearest({data}, {size})"
    return f"{expression}.to(torch.{x.dtype})" if is_converted else expression


def _has_pytorch_nearest_indices(x: Value, node: Node, has_scales: bool) -> bool:
    """Whether `F.interpolate` provably selects the same pixels as MegEngine."""
    old_dims, new_dims = x.dims, node.outputs[0].dims
    if not old_dims or not new_dims:
        return has_scales
    for old, new in zip(old_dims[2:], new_dims[2:]):
        if not isinstance(old, int) or not isinstance(new, int):
            return False
        indices = np.arange(new, dtype=np.float32)
        expected = indices / (np.float32(new) / np.float32(old))
        actual = indices * (np.float32(old) / np.float32(new))
        if not np.array_equal(np.floor(expected), np.floor(actual)):
            return False
    return True


def _translate_col2im(t: Translator, node: Node, x: Value, size: Value, window: Value) -> str:
    window_arguments = ", ".join(
        _format_int_or_tuple(node.attributes[x][:2]) for x in ("dilations", "pads", "strides")
    )
    output_size, kernel_size = t.format_items(size), t.format_items(window)
    return f"F.fold({t.format_tensor(x)}, ({output_size},), ({kernel_size},), {window_arguments})"


LAYER_TRANSLATORS: dict[str, NodeTranslator] = {
    "Conv": _translate_conv,
    "ConvTranspose": _translate_conv,
    "ConvInteger": _translate_conv_integer,
    "MatMulInteger": _translate_matmul_integer,
    "MaxPool": _translate_pool,
    "AveragePool": _translate_pool,
    "Linear": _translate_linear,
    "BatchNorm": _translate_batch_norm,
    "LayerNormalization": _translate_layer_norm,
    "GroupNorm": _translate_group_norm,
    "InstanceNormalization": _translate_group_norm,
    "LSTM": _translate_recurrent,
    "RNN": _translate_recurrent,
    "Resize": _translate_resize,
    "Pad": _translate_pad,
    "Col2Im": _translate_col2im,
}
