"""The interface of a back end, which executes graphs of the lowered IR."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from mgekit.dtypes import BFLOAT16, FLOAT32, Array, DType
from mgekit.errors import UnsupportedError
from mgekit.export.pipeline import Target
from mgekit.graph.interpreter import Runner
from mgekit.onnx_ir.nodes import Graph

OPSET = 20

logger = logging.getLogger("mgekit.runtime")


class BackendOptions(NamedTuple):
    """The validated arguments of a `Session`."""

    threads: int | None = None
    precision: str = "float32"
    device_type: str = "cpu"
    device_index: int = 0
    #: Whether the time to compile counts as much as the time to run.
    is_single_run: bool = False

    def check_supported(
        self, backend: str, device_types: Sequence[str], precisions: Sequence[str]
    ) -> None:
        """Raise `UnsupportedError` unless the device type and the precision are among those."""
        for parameter, value, supported in (
            ("device", self.device_type, device_types),
            ("precision", self.precision, precisions),
        ):
            if value not in supported:
                choices = " or ".join(map(repr, supported))
                raise UnsupportedError(
                    f"backend {backend!r} requires {parameter} {choices}, got {value!r}"
                )


class KernelTime(NamedTuple):
    """One execution of one kernel."""

    #: Contains the name of the IR node, unless the back end inserted the kernel itself.
    node_name: str
    op_type: str
    seconds: float


class Backend(ABC):
    """One instance serves one session. The constructor raises for unsupported options."""

    #: As in `Session(backend=...)`.
    name: ClassVar[str]
    #: The back end that gets the graphs which this one rejects.
    fallback: ClassVar[str | None] = None
    #: The dtypes that its runners cannot accept or return, each with its substitute.
    io_dtypes: ClassVar[Mapping[DType, DType]] = {BFLOAT16: FLOAT32}
    #: Whether its runners return its own tensors, and accept them beside NumPy arrays.
    has_tensors: ClassVar[bool] = False
    #: The operators that it supports, and how they are lowered.
    target: Target

    def __init__(self, options: BackendOptions) -> None:
        self.options = options

    @abstractmethod
    def compile_graph(self, graph: Graph, is_final: bool) -> Runner:
        """Return a function from the input values of `graph` to its output values.

        Args:
            graph: A partition, lowered for `target`.
            is_final: False if other operators may consume the outputs.

        Raises:
            UnsupportedGraphError: The back end is known to compute `graph` wrongly.
        """

    def is_tensor(self, value: object) -> bool:
        """Whether `value` is one of the back end's own tensors."""
        return False

    def import_tensor(self, tensor: Any, dtype: DType) -> Any:
        """Return a caller's `tensor` on the device if it has `dtype`, and else as an array."""
        raise NotImplementedError

    def export_tensors(self, values: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """Return `values` as tensors that share no memory with `inputs` or with a weight."""
        raise NotImplementedError

    def to_numpy(self, values: Sequence[Any]) -> Sequence[Array]:
        """Convert those of `values` that are the back end's own tensors."""
        return values

    def create_profiling_backend(self, directory: str) -> Backend:
        """Return a copy that times its kernels, and that may write traces to `directory`."""
        raise UnsupportedError(f"backend {self.name!r} cannot profile operators")

    def get_kernel_times(self) -> Iterable[KernelTime]:
        """Stop profiling, and return the kernels of all runs but each runner's first, in order."""
        return ()


class UnsupportedGraphError(Exception):
    """The reason why a back end leaves a graph to the next one."""


class FailedCheckError(Exception):
    """A runner found an invalid value, such as an index out of range. NumPy can say where."""


class OwnedArrays(list[Array]):
    """Outputs that share memory with nothing, so that the caller may have them without a copy."""


def generate_port_names(graph: Graph) -> tuple[list[str], list[str]]:
    """Return input names and output names. A back end never sees those of the model file."""
    inputs = [f"input{i}" for i in range(len(graph.inputs))]
    return inputs, [f"output{i}" for i in range(len(graph.outputs))]
