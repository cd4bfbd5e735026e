"""The format-independent interface through which one operator is dumped and loaded."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from mgekit._frozen import Frozen
from mgekit.dtypes import Array, DType
from mgekit.graph.model import Model
from mgekit.graph.nodes import Config, Operator, Var
from mgekit.graph.tensor import Tensor
from mgekit.transforms.edit import DeviceMapper

type Loader = Callable[[Any, list[Var]], Var | Sequence[Var]]
type LoaderMaker = Callable[[str], Loader | None]
type Dumper = Callable[[Any, Operator], None]
type ValueLoader = Callable[[bytes, Any, tuple[int, ...]], Any]
type ValueDumper = Callable[[Array, Operator], bytes]
type TensorModifier = Callable[[str, bool, Any], Any]


class DumpConfig(Frozen):
    """The arguments of `mgekit.save` that apply to one graph."""

    format: str = "v2"
    keep_var_name: int = 2
    keep_opr_name: bool = True
    keep_param_name: bool = True
    keep_opr_priority: bool = True
    compat_older_version: str | None = None
    tensor_value_dumper: ValueDumper | None = None
    user_data: Any = None


class LoadConfig(Frozen):
    """The arguments of `mgekit.load` that apply to one graph."""

    tensor_value_loader: ValueLoader | None = None
    opr_loader_maker: LoaderMaker | None = None
    comp_node_mapper: DeviceMapper | None = None
    const_var_shape: bool = False
    tensor_modifier: TensorModifier | None = None
    user_data: Any = None


class DumpContext(Protocol):
    """What an operator's `dump` writes to.

    Attributes:
        config: The arguments of `save`, as attributes of the same names.
    """

    config: DumpConfig

    @property
    def user_data(self) -> Any:
        """The `user_data` that was passed to `save`."""
        return self.config.user_data

    def write_param(self, param: Any) -> None:
        """Write a param.

        Args:
            param: An instance of a class of `mgekit.params`, or of a `ctypes.Structure` of your
                own that has a 32-bit `TAG`.
        """

    def write_dtype(self, dtype: Any) -> None:
        """Write a dtype, with its scale and zero point.

        Args:
            dtype: A dtype or its name.
        """

    def write_buffer(self, data: bytes | memoryview) -> None:
        """Write some bytes with their length.

        Args:
            data: The bytes.
        """

    def write_tensor(
        self, array: Any, dtype: Any = None, *, name: str | None = None, method: str | None = None
    ) -> None:
        """Write a tensor.

        Args:
            array: Its value. A dtype that MegEngine lacks, such as float64, is narrowed with a
                warning, unless `dtype` asks for that.
            dtype: The dtype to store it in.
            name: Its name, which every method but "VALUE_ANONYMOUS" needs.
            method: "VALUE_ANONYMOUS", "VALUE_SHARED" for a parameter, "VALUE_INPUT" for an input
                with a default, or "META_INPUT" for one with only a dtype and a shape. Without
                it, a tensor is shared if it has a name.
        """


class LoadContext(Protocol):
    """Reads what `dump` wrote, in the same order. Any other read raises `FormatError`.

    Attributes:
        version: The operator's opr_version, or 0 where that is not stored.
        config: The arguments of `load`, as attributes of the same names.
    """

    version: int
    config: LoadConfig

    @property
    def user_data(self) -> Any:
        """The `user_data` that was passed to `load`."""
        return self.config.user_data

    def read_param[P](self, cls: type[P]) -> P:
        """Read a param.

        Args:
            cls: The class that it must have.
        """

    def read_dtype(self) -> DType:
        """Read a dtype."""

    def read_buffer(self) -> bytes:
        """Read what `write_buffer` wrote."""
        return bytes(self.read_shared_buffer())

    def read_shared_buffer(self) -> memoryview:
        """`read_buffer` without the copy."""

    def read_stored_tensor(self) -> Tensor:
        """Read a tensor, with its `name`, `dtype`, `shape` and `array`, which may be None."""

    def read_tensor(self) -> Array:
        """Read a tensor's value, as a read-only array."""


class FileDumpContext(DumpContext, Protocol):
    """Additional methods for built-in operators, when the target is a graph file."""

    def write_stored_tensor(self, tensor: Tensor, shared: bool = False) -> None:
        """A tensor with its name, device and format. `shared` marks a parameter."""

    def write_model(self, model: Model) -> None:
        """Write a nested graph as a buffer, with the options of the outer graph."""


class FileLoadContext(LoadContext, Protocol):
    #: The stored output names, or None if the file does not store the output count.
    names: Sequence[str | None] | None
    op_config: Config

    def count_unread_items(self) -> tuple[int, int, int]:
        """The counts of unread params, buffers and tensors."""

    def read_model(self) -> Model: ...
