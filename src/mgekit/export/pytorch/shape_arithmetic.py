"""Shape arithmetic on Python scalars. A function returns None if the node needs tensors."""

import functools

import numpy as np

from mgekit.export.pytorch.translator import NodeTranslator, ScalarList, Translator
from mgekit.onnx_ir.nodes import Node, Value

_OPERATOR_SYMBOLS = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "FloorDiv": "//", "Mod": "%"}
_BINARY_TEMPLATES = {
    **{op_type: f"({{}}) {sign} ({{}})" for op_type, sign in _OPERATOR_SYMBOLS.items()},
    **{op_type: f"torch.sym_{op_type.lower()}({{}}, {{}})" for op_type in ("Max", "Min")},
}


def translate_shape(t: Translator, node: Node, x: Value) -> ScalarList | str:
    start, end = node.attributes.get("start", 0), node.attributes.get("end")
    dims = x.dims if x.array is None else x.array.shape
    if dims is None and (end is None or min(start, end) < 0):
        return f"torch.tensor({t.format_tensor(x)}.shape[{start}:{end}], device=$device)"
    axes = range(start, end or 0) if dims is None else range(len(dims))[start:end]
    static_dims = [dims[i] if dims and isinstance(dims[i], int) else None for i in axes]
    shape_expression = f"{t.format_tensor(x)}.shape"
    return ScalarList(
        [
            t.assign_scalar(f"{shape_expression}[{i}]") if n is None else str(n)
            for i, n in zip(axes, static_dims)
        ]
    )


def _is_exact(value: Value, is_divisor: bool) -> bool:
    """Whether Python arithmetic matches that of the dtype, as for a dimension divided by 2."""
    if value.dtype != "float32":
        return value.dtype in ("int32", "int64", "float64")
    # float32 is exact only for divisors that are small powers of two, and for multiples of 1/64.
    if is_divisor:
        return value.array is not None and bool(np.isin(value.array, 2.0 ** np.arange(7)).all())
    return value.array is None or bool(np.all(value.array * 64 % 1 == 0))


def _translate_binary(t: Translator, node: Node, a: Value, b: Value) -> ScalarList | None:
    x, y, template = t.get_scalars(a), t.get_scalars(b), _BINARY_TEMPLATES[node.op_type]
    if not (x and y and _is_exact(a, False) and _is_exact(b, node.op_type == "Div")):
        return None
    if node.attributes.get("fmod"):
        return None
    if node.op_type == "Div" and "int" in a.dtype:
        template = f"torch.sym_int({template})"
    count = max(len(x.items), len(y.items)) if x.items and y.items else 0
    pairs = zip((x.items * count)[:count], (y.items * count)[:count])
    return ScalarList(
        [t.assign_scalar(template.format(*pair)) for pair in pairs], x.is_scalar and y.is_scalar
    )


def _translate_cast(t: Translator, node: Node, x: Value) -> ScalarList | None:
    scalars, dtype = t.scalars.get(x), node.outputs[0].dtype
    if not scalars or x.dtype == "bool" or dtype not in ("int32", "int64", "float32", "float64"):
        return None
    if "float" in x.dtype and "int" in dtype:
        return scalars._replace(
            items=[t.assign_scalar(f"torch.sym_int({item})") for item in scalars.items]
        )
    return None if (x.dtype, dtype) == ("float64", "float32") else scalars


def _translate_floor(t: Translator, node: Node, x: Value) -> ScalarList | None:
    scalars = t.scalars.get(x)
    return scalars and scalars._replace(items=[f"math.floor({item})" for item in scalars.items])


def _translate_concat(t: Translator, node: Node, *parts: Value) -> ScalarList | None:
    operands = [numbers for part in parts if (numbers := t.get_scalars(part))]
    return (
        ScalarList([x for scalars in operands for x in scalars.items])
        if len(operands) == len(parts)
        else None
    )


def _translate_gather(t: Translator, node: Node, x: Value, index: Value) -> ScalarList | None:
    if not (scalars := t.get_scalars(x)) or index.array is None or index.array.ndim > 1:
        return None
    return ScalarList([scalars.items[i] for i in index.array.reshape(-1)], index.array.ndim == 0)


def _translate_slice(
    t: Translator, node: Node, x: Value, *bounds: Value | None
) -> ScalarList | None:
    arrays = [bound.array for bound in (*bounds[:2], *bounds[3:]) if bound]
    known, scalars = [int(array[0]) for array in arrays if array is not None], t.get_scalars(x)
    return (
        ScalarList(scalars.items[slice(*known)]) if scalars and len(known) == len(arrays) else None
    )


def _translate_view(t: Translator, node: Node, x: Value, operand: Value) -> ScalarList | None:
    if not (scalars := t.get_scalars(x)) or operand.array is None:
        return None
    rank, count = int(not scalars.is_scalar), operand.array.size
    rank = {"Reshape": count, "Squeeze": rank - count, "Unsqueeze": rank + count}[node.op_type]
    return ScalarList(scalars.items, rank == 0) if rank <= 1 else None


def _translate_product(t: Translator, node: Node, x: Value, *axes: Value) -> ScalarList | None:
    scalars = t.get_scalars(x)
    is_scalar = not node.attributes.get("keepdims", 1)
    return (
        ScalarList([t.assign_scalar(" * ".join(scalars.items) or "1")], is_scalar)
        if scalars
        else None
    )


_SCALAR_TRANSLATORS: dict[str, NodeTranslator] = {
    **dict.fromkeys(_BINARY_TEMPLATES, _translate_binary),
    **dict.fromkeys(["Reshape", "Squeeze", "Unsqueeze"], _translate_view),
    "Cast": _translate_cast,
    "Floor": _translate_floor,
    "Concat": _translate_concat,
    "Gather": _translate_gather,
    "Slice": _translate_slice,
    "ReduceProd": _translate_product,
}


def add_scalar_path(op_type: str, entry: NodeTranslator) -> NodeTranslator:
    """Wrap `entry` so that it first tries to compute on Python scalars."""

    @functools.wraps(entry)
    def translate_node(t: Translator, node: Node, *inputs: Value | None) -> str | ScalarList | None:
        has_scalar_inputs = all(t.get_scalars(value) for value in inputs if value)
        result = has_scalar_inputs and _SCALAR_TRANSLATORS[op_type](t, node, *inputs)
        return result or entry(t, node, *inputs)

    return translate_node if op_type in _SCALAR_TRANSLATORS else entry
