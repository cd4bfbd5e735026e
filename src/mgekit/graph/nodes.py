"""Variables and operators. Both are immutable and compared by identity."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import FrozenInstanceError
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from mgekit._frozen import Frozen
from mgekit.dtypes import Array, DType
from mgekit.errors import GraphError
from mgekit.graph.inference import MAX_PROPAGATED_ELEMENTS, infer_outputs
from mgekit.graph.pickling import picklable
from mgekit.graph.registry import REGISTRY, Rules, get_rules
from mgekit.graph.shapes import Shape, Symbol, UnknownSize, is_static
from mgekit.graph.tensor import Tensor

#: The result of inference for one variable: its dtype, `optional_dims` and `known_value`.
type InferredType = tuple[DType, Shape | None, Array | Tensor | None]

#: Operators are numbered in order of creation. Sorting by that serial number yields a topological
#: order that is also the order of the file or of the program that created them.
serials = itertools.count()

_value_reads: ContextVar[set[Var] | None] = ContextVar("value_reads", default=None)

#: The builders that implement `a + b`, `a[i]` and the other methods of `Var`. The package
#: `operators` registers them.
VAR_METHOD_BUILDERS: dict[str, Callable[..., Var]] = {}


def _create_method(builder: str) -> Callable[..., Var]:
    return lambda *args: VAR_METHOD_BUILDERS[builder](*args)


def _create_reflected_method(builder: str) -> Callable[[Var, Any], Var]:
    return lambda self, other: VAR_METHOD_BUILDERS[builder](other, self)


@contextlib.contextmanager
def record_value_reads() -> Iterator[set[Var]]:
    """Collect the variables whose values are read inside the `with` block."""
    variables: set[Var] = set()
    token = _value_reads.set(variables)
    try:
        yield variables
    finally:
        _value_reads.reset(token)


def _reject_mutation(node: object, name: str, value: object = None) -> NoReturn:
    raise FrozenInstanceError(
        f"cannot change {name!r}: a graph is immutable, so use mgekit.rename or mgekit.replace"
    )


class _VarFields:
    """The mutable base of `Var`, which is initialized and then frozen by assigning `__class__`.

    Initializing frozen nodes with `object.__setattr__` makes a long chain 29% slower to load.
    """

    __slots__ = ("_dims", "_known", "dtype", "index", "name", "owner")
    owner: Operator
    index: int
    name: str | None
    dtype: DType
    _dims: Shape | None
    _known: Array | Tensor | None


def _create_var(
    owner: Operator, index: int, name: str | None, dtype: DType, dims: Any = None, known: Any = None
) -> Var:
    var: Any = _VarFields()
    var.owner, var.index, var.name = owner, index, name
    var.dtype, var._dims, var._known = dtype, dims, known
    var.__class__ = Var
    return var


class Var(_VarFields):
    """One output of an operator. It is immutable, and `==` compares by identity.

    Attributes:
        name: Its name, or None.
        dtype: The type of its elements.
        owner: The operator that produces it.
    """

    __slots__ = ()
    __setattr__ = __delattr__ = _reject_mutation
    __array_ufunc__ = None  # NumPy then defers `array + var` to `__radd__`

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for name, value in state[1].items():
            object.__setattr__(self, name, value)

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """The shape for the example input shapes, with None for a data-dependent dimension.

        It is None itself if even the rank is unknown.
        """
        dims = self._dims
        if dims is None or is_static(dims):
            return dims  # type: ignore[return-value]
        return tuple(None if isinstance(dim, Symbol) else dim for dim in dims)

    @property
    def dims(self) -> Shape:
        """The shape, with a symbol for each unknown dimension."""
        if self._dims is None:
            raise UnknownSize(
                f"the rank of {self!r} is not known ahead of time; specify an example input shape"
            )
        return self._dims

    @property
    def optional_dims(self) -> Shape | None:
        """`dims`, or None if the rank is unknown."""
        return self._dims

    @property
    def is_static(self) -> bool:
        """Whether every dimension is known."""
        return self._dims is not None and is_static(self._dims)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.dims)

    @property
    def known_value(self) -> Array | Tensor | None:
        """What inference knows of the value, without decoding a weight.

        It is a weight's `Tensor`, an array (of dtype object if it contains symbols), or None.
        """
        if (reads := _value_reads.get()) is not None:
            reads.add(self)
        return self._known

    @property
    def value(self) -> Array | None:
        """The value of a weight, or of a small tensor that inference has computed."""
        known = self.known_value
        if isinstance(known, Tensor):
            return known.array
        return None if known is None or known.dtype.hasobject else known

    @property
    def is_known(self) -> bool:
        """Whether `value` is not None. This never decodes a weight."""
        known = self._known
        return known is not None and (isinstance(known, Tensor) or not known.dtype.hasobject)

    def get_elements(self) -> Shape:
        """The elements of a small integer tensor, such as a shape, with symbols where unknown."""
        count = math.prod(map(int, self.dims))
        if count > MAX_PROPAGATED_ELEMENTS:
            raise GraphError(
                f"{self!r} is too long for a shape, which has at most "
                f"{MAX_PROPAGATED_ELEMENTS} elements"
            )
        value = self.known_value
        known = value.array if isinstance(value, Tensor) else value
        if known is None:
            # Stored, so that every consumer of this variable sees the same symbols.
            known = np.array([Symbol() for _ in range(count)], object)
            object.__setattr__(self, "_known", known)
        return tuple([x if isinstance(x, Symbol) else int(x) for x in known.ravel().tolist()])

    __add__, __radd__ = _create_method("add"), _create_reflected_method("add")
    __sub__, __rsub__ = _create_method("subtract"), _create_reflected_method("subtract")
    __mul__, __rmul__ = _create_method("multiply"), _create_reflected_method("multiply")
    __truediv__, __rtruediv__ = _create_method("divide"), _create_reflected_method("divide")
    __floordiv__, __rfloordiv__ = (
        _create_method("floor_divide"),
        _create_reflected_method("floor_divide"),
    )
    __mod__, __rmod__ = _create_method("remainder"), _create_reflected_method("remainder")
    __pow__, __rpow__ = _create_method("power"), _create_reflected_method("power")
    __matmul__, __rmatmul__ = _create_method("matmul"), _create_reflected_method("matmul")
    __and__, __rand__ = _create_method("logical_and"), _create_reflected_method("logical_and")
    __or__, __ror__ = _create_method("logical_or"), _create_reflected_method("logical_or")
    __xor__, __rxor__ = _create_method("logical_xor"), _create_reflected_method("logical_xor")
    __lt__, __gt__ = _create_method("less"), _create_reflected_method("less")
    __le__, __ge__ = _create_method("less_equal"), _create_reflected_method("less_equal")
    __neg__, __abs__, __invert__ = (
        _create_method("negative"),
        _create_method("abs"),
        _create_method("logical_not"),
    )
    __getitem__ = _create_method("getitem")

    def astype(self, dtype: Any) -> Var:
        """Cast to another dtype.

        Args:
            dtype: A dtype or its name.
        """
        return VAR_METHOD_BUILDERS["astype"](self, dtype)

    def reshape(self, *shape: Any) -> Var:
        """Reshape to `shape`, passed as separate dimensions or as one sequence."""
        return VAR_METHOD_BUILDERS["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Var:
        """Permute the axes into the order `axes`, or reverse them if none is passed."""
        return VAR_METHOD_BUILDERS["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    def __bool__(self) -> NoReturn:
        raise GraphError(f"{self!r} has no value yet, so it is neither true nor false")

    def __iter__(self) -> NoReturn:
        raise TypeError("a Var cannot be iterated; index it, or put it in a list")

    def __repr__(self) -> str:
        dims = "..." if self._dims is None else ", ".join(map(str, self._dims))
        return f"<{'' if self.name is None else repr(self.name) + ' '}{self.dtype}[{dims}]>"


@picklable
class Config(Frozen):
    """The attributes that every operator has in addition to its params."""

    name: str | None = None
    output_dtype: DType | None = None  # set if it cannot be inferred, as for quantized outputs
    priority: int = 0
    devices: tuple[str, ...] = ()


NO_CONFIG = Config()


class _OperatorFields[Data]:
    """The mutable base of `Operator`. See `_VarFields`."""

    __slots__ = "config data inputs names outputs params rules serial type".split()  # noqa: SIM905
    type: str
    rules: Rules
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    params: tuple[Any, ...]
    config: Config
    #: The output names. For an unknown operator, they also determine the output count.
    names: tuple[str | None, ...] | None
    serial: int
    if TYPE_CHECKING:  # a read-only attribute makes `Data` covariant

        @property
        def data(self) -> Data: ...


class Operator[Data = object](_OperatorFields[Data]):
    """An immutable node of a graph. The constructor infers its outputs, or raises `GraphError`.

    Attributes:
        type: MegEngine's name for it, such as "Elemwise".
        inputs: The variables that it consumes.
        outputs: The variables that it produces.
        params: Instances of the classes in `mgekit.params`.
        data: Attributes that params cannot represent: tensors, a callback or a loop's body.
    """

    __slots__ = ()
    __setattr__ = __delattr__ = _reject_mutation
    __setstate__ = Var.__setstate__

    def __new__(
        cls,
        type: str,
        inputs: Iterable[Var] = (),
        params: Iterable[Any] = (),
        *,
        data: Data | None = None,
        config: Config = NO_CONFIG,
        names: Sequence[str | None] | None = None,
    ) -> Operator[Data]:
        op: Any = _OperatorFields()
        op.inputs, op.params, op.outputs = tuple(inputs), tuple(params), ()
        # `inputs` may be a generator, so it is consumed first: producers need lower serials.
        op.type, op.rules, op.serial = type, get_rules(type), next(serials)
        op.data, op.config, op.names = data, config, None if names is None else tuple(names)
        op.__class__ = cls
        for var in op.inputs:
            if not isinstance(var, Var):
                raise GraphError(
                    f"the inputs of {type} must be variables, got {var.__class__.__name__}"
                )
        infer_outputs(op, _create_var)
        return op

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {name: getattr(self, name) for name in _OperatorFields.__slots__}
        return object.__new__, (Operator,), (None, fields)

    @property
    def param(self) -> Any:
        """The first param, which for most operators is the only one."""
        return self.params[0]

    @property
    def name(self) -> str | None:
        """The operator's own name, or None."""
        return self.config.name

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The tensors of an input or a weight, one for each output. Empty for other operators."""
        return self.data if self.rules.holds_tensors else ()  # type: ignore[return-value]

    @property
    def output(self) -> Var:
        """The first output, which for most operators is the only one."""
        return self.outputs[0]

    def copy(self, inputs: Iterable[Var] | None = None, **changes: Any) -> Operator[Data]:
        """Copy this operator, with `changes` applied. To copy a loop, use `shallow_copy`."""
        fields: dict[str, Any] = {
            "data": self.data,
            "config": self.config,
            "names": self.names,
            **changes,
        }
        params = fields.pop("params", self.params)
        copy = Operator(self.type, self.inputs if inputs is None else inputs, params, **fields)
        if not copy.inputs:  # a resized or renamed input keeps its index in `Model.inputs`
            object.__setattr__(copy, "serial", self.serial)
        return copy

    def __repr__(self) -> str:
        name = self.name or next((name for name in self.names or () if name), None)
        # A mode that is the only field of the param identifies the operation, so it is shown.
        has_mode = self.params and list(getattr(self.param, "_field_types", ())) == ["mode"]
        label = f"{self.type} {self.param.mode}" if has_mode else self.type
        if name is None:
            return label
        # MegEngine's generated names contain whole expressions.
        return f"{label} {name if len(name) <= 60 else name[:57] + '...'!r}"


def create_inferred_outputs(
    type: str,
    inputs: tuple[Var, ...],
    params: tuple[Any, ...],
    data: Any,
    config: Config,
    names: tuple[str | None, ...],
    output_types: Sequence[InferredType],
) -> tuple[Var, ...]:
    """Create an operator with known output types, skipping inference, and return its outputs.

    It is separate from `Operator()`, whose argument handling makes a long chain 21% slower to load.
    """
    op: Any = _OperatorFields()
    op.type, op.rules, op.serial = type, REGISTRY.get(type) or get_rules(type), next(serials)
    op.inputs, op.params, op.data = inputs, params, data
    op.config, op.names = config, names
    if len(output_types) == 1:
        dtype, dims, known = output_types[0]
        op.outputs = (_create_var(op, 0, names[0], dtype, dims, known),)
    else:
        op.outputs = tuple(
            [
                _create_var(op, i, names[i], *output_type)
                for i, output_type in enumerate(output_types)
            ]
        )
    op.__class__ = Operator
    return op.outputs


def apply(
    type: str, inputs: Iterable[Var], *params: Any, dtype: DType | None = None, data: Any = None
) -> Var:
    """Create an operator and return its first output. `dtype` is its `output_dtype`."""
    config = NO_CONFIG if dtype is None else Config(output_dtype=dtype)
    return Operator(type, inputs, params, data=data, config=config).outputs[0]
