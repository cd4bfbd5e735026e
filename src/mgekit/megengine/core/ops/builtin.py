"""Raw operators, which a few models apply directly: `apply(builtin.Reduce("sum", 1), x)`."""

import enum
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, ClassVar

from mgekit import ops, params
from mgekit.errors import UnsupportedError
from mgekit.formats.mge.wire import schema
from mgekit.graph.nodes import Config, Operator
from mgekit.graph.nodes import apply as apply_operator
from mgekit.graph.registry import get_rules
from mgekit.megengine.compute_mode import resolve_compute_mode
from mgekit.megengine.lazy.dtype_rules import to_dtype
from mgekit.megengine.lazy.lazy_tensor import state
from mgekit.megengine.lazy.operands import get_rank, to_dims, to_var
from mgekit.megengine.tensor import (
    Tensor,
    apply_elemwise,
    apply_reduction,
    call_builder,
    move_to_device,
    multiply_matrices,
    wrap_var,
)
from mgekit.operators.core.shape import NO_AXIS
from mgekit.operators.indexing.slicing import IndexItem, apply_index_operator

_Function = Callable[..., Any]
#: The options that select a kernel or a device, or that a parameter struct does not store.
_NON_PARAM_OPTIONS = "comp_node", "dtype", "strategy", "workspace_limit"
#: The output dtype of each `data_type` of Reduce that accumulates in float32.
_REDUCE_DTYPES = {"DEFAULT": None, "FLOAT_O32XC32": "float32", "FLOAT_O16XC32": "float16"}


class OpDef:
    """An operator with its parameters, which are its attributes. Calling it applies it."""

    #: Maps the operator's parameters to a function of tensors.
    _factory: ClassVar[Callable[..., _Function]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        type(self)._factory(*args, **kwargs)  # validates them
        bound = inspect.signature(type(self)._factory).bind(*args, **kwargs)
        bound.arguments.pop("slices", None)  # they repeat `items`
        field_names = getattr(_find_param_class(type(self).__name__), "_field_types", ())
        vars(self).update(zip(field_names, bound.arguments.pop("values", ())))
        vars(self).update(bound.arguments.pop("options", {}), **bound.arguments)

    @classmethod
    def _from_state(cls, options: dict[str, Any]) -> OpDef:
        """Create it from a `.tm` file, which also stores attributes that are no parameters."""
        parameters = inspect.signature(cls._factory).parameters
        return cls(
            **{k: x for k, x in options.items() if k in parameters or "options" in parameters}
        )

    def _get_options(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    def __call__(self, *inputs: Any) -> Any:
        return type(self)._factory(**self._get_options())(*inputs)

    def __eq__(self, other: Any) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(type(self))


#: The subclasses of `OpDef`, by name.
OPERATORS: dict[str, Any] = {}


def _register_operator(factory: Callable[..., _Function], name: str | None = None) -> Any:
    name = name or factory.__name__
    members: dict[str, Any] = {"_factory": staticmethod(factory), "__module__": __name__}
    for field, field_type in getattr(_find_param_class(name), "_field_types", {}).items():
        if isinstance(field_type, tuple):
            enum_name = field.title().replace("_", "")
            members[enum_name] = enum.StrEnum(enum_name, {value: value for value in field_type})
    OPERATORS[name] = type(name, (OpDef,), members)
    return OPERATORS[name]


def _find_param_class(name: str) -> Any:
    entry = schema.TYPES.get(name)
    return schema.get_param_class(entry.params[0]) if entry and entry.params else None


def apply(op: _Function, *inputs: Any) -> tuple[Tensor, ...]:
    """Apply `op` to `inputs`, and return its outputs as a tuple."""
    result = op(*inputs)
    return (result,) if isinstance(result, Tensor) else tuple(result)


def get_mode_name(mode: Any) -> str:
    return str(getattr(mode, "name", mode)).rpartition(".")[2].upper()


@_register_operator
def Elemwise(mode: Any) -> _Function:
    return functools.partial(apply_elemwise, get_mode_name(mode))


@_register_operator
def Reduce(
    mode: Any = "sum",
    axis: int | None = None,
    data_type: Any = None,
    keepdim: bool = True,
) -> _Function:
    reduces_all_axes = axis is None or abs(axis) > NO_AXIS
    type_name = get_mode_name(data_type or "default")
    if type_name not in _REDUCE_DTYPES:
        raise UnsupportedError(f"data_type must be in {[*_REDUCE_DTYPES]}, got {data_type!r}")

    def reduce_tensor(x: Tensor) -> Tensor:
        dtype = _REDUCE_DTYPES[type_name]
        y = apply_reduction(
            get_mode_name(mode),
            x if dtype is None else x.astype("float32"),
            None if reduces_all_axes else axis,
            keepdim and not reduces_all_axes,
        )
        return y if dtype is None else y.astype(dtype)

    return reduce_tensor


@_register_operator
def GetVarShape(axis: int = NO_AXIS) -> _Function:
    return lambda x: call_builder(ops.shape_of, x, None if axis == NO_AXIS else axis)


@_register_operator
def Identity(comp_node: Any = None) -> _Function:
    # `backward` ignores a result that is the attached variable itself.
    return lambda x: move_to_device(
        wrap_var(ops.identity(to_var(x)), not get_rank(x)) if state.tapes else Tensor(x), comp_node
    )


Copy = OPERATORS["Copy"] = Identity


@_register_operator
def TypeCvt(dtype: Any) -> _Function:
    return lambda x: wrap_var(to_var(x, dtype), not get_rank(x))


@_register_operator
def AddAxis(axis: list[int]) -> _Function:
    return lambda x: functools.reduce(lambda y, i: y[(slice(None),) * i + (None,)], axis, x)


@_register_operator
def RemoveAxis(axis: list[int]) -> _Function:
    return lambda x: wrap_var(
        functools.reduce(ops.squeeze, axis, to_var(x)), len(axis) == get_rank(x)
    )


@_register_operator
def Dimshuffle(pattern: list[int]) -> _Function:
    return lambda x: x.transpose(["x" if i < 0 else i for i in pattern])


@_register_operator
def Reshape(axis: int = NO_AXIS, shape: Any = ()) -> _Function:
    return lambda x, target_shape=shape: x.reshape(
        [-1 if i == axis else dim for i, dim in enumerate(to_dims(target_shape))]
    )


@_register_operator
def Broadcast(shape: Any = ()) -> _Function:
    return lambda x, target_shape=shape: x._broadcast(target_shape)


@_register_operator
def Concat(axis: int = 0, comp_node: Any = None) -> _Function:
    return lambda *parts: move_to_device(call_builder(ops.concat, parts, axis), comp_node)


@_register_operator
def Linspace(endpoint: bool = True, comp_node: Any = None) -> _Function:
    return lambda start, stop, count: move_to_device(
        call_builder(ops.linspace, start, stop, count, endpoint), comp_node
    )


@_register_operator
def MatrixMul(
    transposeA: bool = False,
    transposeB: bool = False,
    compute_mode: Any = "default",
    format: Any = "default",
    strategy: Any = None,
    workspace_limit: int | None = None,
    dimA: int | None = None,
    dimB: int | None = None,
) -> _Function:
    if get_mode_name(format) != "DEFAULT":
        raise UnsupportedError(f"format must be 'default', got {format!r}")
    mode = resolve_compute_mode(get_mode_name(compute_mode))
    return lambda a, b: multiply_matrices(a, b, transposeA, transposeB, mode)


BatchedMatrixMul = OPERATORS["BatchedMatrixMul"] = MatrixMul


@_register_operator
def FakeQuant(qmin: int, qmax: int) -> _Function:
    param = params.FakeQuant(qmin, qmax)
    return lambda *inputs: wrap_var(
        apply_operator("FakeQuant", [to_var(x, "float32") for x in inputs], param),
        not get_rank(inputs[0]),
    )


def _make_indexing_function(op_type: str, /, items: Any, *slices: Any, **options: Any) -> _Function:
    """Each of `items` is an axis, and four flags: whether begin, end, step and index are inputs."""

    def index_tensor(x: Tensor, *indices: Tensor) -> Tensor:
        index_vars = map(to_var, indices)
        operands = [to_var(x), *([next(index_vars)] if re.search("Set|Incr", op_type) else [])]
        index_items = [
            IndexItem(axis, *(next(index_vars) if f else None for f in flags))
            for axis, *flags in items
        ]
        removed_axis_count = (
            sum(item.idx is not None for item in index_items) if op_type == "Subtensor" else 0
        )
        return wrap_var(
            apply_index_operator(op_type, operands, index_items),
            removed_axis_count == get_rank(x),
        )

    return index_tensor


Subtensor = _register_operator(functools.partial(_make_indexing_function, "Subtensor"), "Subtensor")


def _make_graph_operator(name: str, /, *values: Any, **options: Any) -> _Function:
    """Return the function that applies the graph operator `name`, whose one param has `options`."""
    param_class = _find_param_class(name)
    field_types = getattr(param_class, "_field_types", {})
    fields = {key: value for key, value in options.items() if key not in _NON_PARAM_OPTIONS}
    fields |= dict(zip(list(field_types)[: len(values)], values, strict=True))
    if unknown := sorted(fields.keys() - field_types.keys()):
        raise UnsupportedError(f"the options of {name} must be in {[*field_types]}, got {unknown}")
    if not get_rules(name).pure:
        raise UnsupportedError(f"{name} has state or side effects, so `apply` cannot run it")
    for key, value in fields.items():
        if isinstance(field_types[key], tuple) and not isinstance(value, int):
            names = {choice.upper(): choice for choice in field_types[key]}
            fields[key] = names.get(get_mode_name(value), value)
    dtype = options.get("dtype")
    config = Config(output_dtype=None if dtype is None else to_dtype(dtype))
    param = param_class(**fields)
    return lambda *inputs: map(
        wrap_var, Operator(name, [to_var(x) for x in inputs], [param], config=config).outputs
    )


for _name, _entry in schema.TYPES.items():
    if _name not in OPERATORS and len(_entry.params) == 1:
        _is_indexing = _find_param_class(_name) is params.IndexDescMaskDump
        _factory = _make_indexing_function if _is_indexing else _make_graph_operator
        globals()[_name] = _register_operator(functools.partial(_factory, _name), _name)
