"""The state dict key of each weight of a model.

A key is the weight's dotted name if that is a safe attribute path. Otherwise it is derived from the
layer, as in `conv3.weight`. It depends only on the model, so trained weights can be loaded back.
"""

import keyword
import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator

from mgekit.errors import GraphError
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import build_consumer_map
from mgekit.graph.shapes import MAX_RANK
from mgekit.operators.core import tensors
from mgekit.operators.core.tensors import WEIGHT_TYPES

VIEWS = ("Reshape", "AxisAddRemove")
STATISTICS = ("running_mean", "running_var")
_PARTS = ("weight", "bias", *STATISTICS)
#: By layer type, the stem of its generated name, and the indices of the inputs named in `_PARTS`.
_LAYERS = {
    **dict.fromkeys(["Convolution", "Convolution3D", "ConvBias"], ("conv", (1, 2))),
    **dict.fromkeys(["ConvolutionBackwardData", "Convolution3DBackwardData"], ("deconv", (0,))),
    **dict.fromkeys(["LayerNorm", "GroupNorm", "InstanceNorm"], ("norm", (1, 2))),
    "MatrixMul": ("linear", (1,)),
    "BatchNorm": ("bn", (1, 2, 3, 4)),
}
#: The attributes of `nn.Module` and `nn.ModuleList`, which a key must not shadow.
_RESERVED_ATTRIBUTES = {
    "add_module",
    "append",
    "apply",
    "bfloat16",
    "buffers",
    "call_super_init",
    "children",
    "compile",
    "cpu",
    "cuda",
    "double",
    "dump_patches",
    "eval",
    "extend",
    "extra_repr",
    "float",
    "forward",
    "half",
    "insert",
    "ipu",
    "load_state_dict",
    "modules",
    "mtia",
    "parameters",
    "pop",
    "requires_grad_",
    "share_memory",
    "smart_apply",
    "state_dict",
    "to",
    "to_empty",
    "train",
    "training",
    "type",
    "xpu",
    "zero_grad",
    "T_destination",
}
_RESERVED_PATTERN = r"_|(get|set)_(buffer|extra|param|submod)|named_|register_|constant\d+$"
#: The keys in the state dict of generated source that are not weights of the model.
AUXILIARY_KEYS = re.compile(r"(.*\.)?(num_batches_tracked|constant\d+)")
#: A larger number in a key is not an index into a list of layers.
_MAX_LIST_LENGTH = 1000


def find_unused_name(name_hint: str, used_names: Container[str], separator: str = "_") -> str:
    """Unlike those of `NameScope`, these suffixes start at 2. Stored keys depend on that."""
    name, count = name_hint, 1
    while name in used_names:
        count += 1
        name = f"{name_hint}{separator}{count}"
    return name


def assign_weight_keys(model: Model) -> dict[Var, str]:
    """Return the key of each float weight. Scalar constants and shape operands have none."""
    shape_operands, consumers = _find_shape_operands(model), build_consumer_map(model.operators)
    scalar_biases = {
        var
        for op in model.operators
        if op.type in _LAYERS and op.output.dtype.is_float and (op.output.shape or ())[1:2] == (1,)
        for part, var in _find_layer_weights(op, consumers)
        if part == "bias" and var.dtype.is_float and (var.name or var.ndim == op.output.ndim)
    }
    stored = [var for op in model.operators if op.type in WEIGHT_TYPES for var in op.outputs]
    weights = {
        var: derive_key_from_name(var)
        for var in stored
        if (_is_weight(var) or var in scalar_biases) and var not in shape_operands
    }
    uses = Counter(weights.values())
    prefixes = {prefix for key in uses if key for prefix in _list_prefixes(key)}
    keys = {v: key for v, key in weights.items() if key and uses[key] == 1 and key not in prefixes}
    used_names, counts = {*keys.values(), *prefixes}, Counter[str]()

    def generate_name(stem: str) -> str:
        counts[stem] += 1
        return find_unused_name(f"{stem}{counts[stem]}", used_names)

    def assign_key(var: Var, key: str) -> None:
        keys[var] = find_unused_name(key, used_names)
        used_names.update([keys[var], *_list_prefixes(keys[var])])

    for op in (op for op in model.operators if op.type in _LAYERS):
        parts = {part: var for part, var in _find_layer_weights(op, consumers) if var in weights}
        if "weight" in parts and parts["weight"] not in keys:
            layer = next((keys[v].rpartition(".")[0] for v in parts.values() if v in keys), "")
            if not layer or f"{layer}.weight" in used_names:
                layer = generate_name(_LAYERS[op.type][0])
            for part, var in parts.items():
                if var not in keys:
                    assign_key(var, f"{layer}.{part}")
    for var in (var for var in weights if var not in keys):
        assign_key(var, generate_name("param"))
    return keys


def derive_key_from_name(var: Var) -> str | None:
    """Return the key that the weight's own name gives it, or None."""
    return escape_key(var.name or var.owner.tensors[var.index].name or "")


def escape_key(name: str) -> str | None:
    """Return `name` as an attribute path, or None if it is not a dotted identifier."""
    if len(name) > 200 or name.count(".") > 15 or not re.fullmatch(r"\w+(\.\w+)*", name, re.ASCII):
        return None
    *prefixes, last = name.split(".")
    return ".".join(
        [*(x if _is_index(x) else _escape_attribute(x) for x in prefixes), _escape_attribute(last)]
    )


def _is_index(part: str) -> bool:
    return part.isdecimal() and str(int(part)) == part and int(part) < _MAX_LIST_LENGTH


def _escape_attribute(part: str) -> str:
    if part[0].isdecimal() or re.match(_RESERVED_PATTERN, part):
        return f"m_{part}"
    return f"{part}_" * (keyword.iskeyword(part) or part in _RESERVED_ATTRIBUTES) or part


def group_keys_by_prefix(keys: Iterable[str]) -> dict[str, list[str]]:
    """Map the key of each module, such as `a` and `a.b` for `a.b.weight`, to the keys under it."""
    groups: dict[str, list[str]] = {}
    for key in keys:
        for prefix in _list_prefixes(key):
            groups.setdefault(prefix, []).append(key)
    return groups


def _list_prefixes(key: str) -> list[str]:
    return [key[: dot.start()] for dot in re.finditer(r"\.", key)]


def _is_weight(var: Var) -> bool:
    if not var.dtype.is_float or 0 in var.dims:
        return False
    is_scalar = set(var.dims) == {1} and var.owner.type == "ImmutableTensor"
    return not is_scalar or (derive_key_from_name(var) or "").endswith(_PARTS)


def _find_shape_operands(model: Model) -> set[Var]:
    """Find the variables upstream of inferred integers, such as an interpolation's factors."""
    operands: set[Var] = set()
    for op in reversed(model.operators):
        is_shape_value = op.output.dtype.is_integer and op.output.known_value is not None
        if op.type != "GetVarShape" and (is_shape_value or op.output in operands):
            operands.update(op.inputs)
        operands.update(x for x in op.inputs if _sets_output_shape(x, op))
    return operands


def _sets_output_shape(x: Var, op: Operator) -> bool:
    """Whether the values of the float vector `x` determine the shape, as a warp's size does."""
    if not x.dtype.is_float or not x.is_known or x.ndim != 1 or int(x.dims[0]) > MAX_RANK:
        return False
    placeholder = tensors.input("operand", x.dtype, x.dims)
    try:
        return (
            op.copy([placeholder if y is x else y for y in op.inputs]).output.shape
            != op.output.shape
        )
    except GraphError:  # it must be a constant
        return True


def skip_views(var: Var) -> Var:
    while var.owner.type in VIEWS:
        var = var.owner.inputs[0]
    return var


def _find_layer_weights(
    op: Operator, consumers: dict[Var, list[Operator]]
) -> Iterator[tuple[str, Var]]:
    """Yield the weights of a layer, and the bias that is added to its output."""
    indices = [i for i in _LAYERS[op.type][1] if i < len(op.inputs)]
    yield from zip(_PARTS, (skip_views(op.inputs[i]) for i in indices))
    result = op.output
    while len(indices) == 1 and len(consumers.get(result, ())) == 1:
        (consumer,) = consumers[result]
        if (
            consumer.type == "Elemwise"
            and "ADD" in consumer.param.mode
            and len(consumer.inputs) == 2
        ):
            yield "bias", skip_views(consumer.inputs[consumer.inputs[0] is result])
        if consumer.type not in VIEWS:
            return
        result = consumer.output
