"""The registry of rules for each operator type."""

# `Operator` and `Var` cannot be imported here, so `inspect.signature` needs string annotations.
from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from mgekit.dtypes import UNKNOWN, Array, DType
from mgekit.errors import GraphError, UnsupportedError
from mgekit.graph.hooks import RULE_PROVIDERS
from mgekit.graph.shapes import UnknownSize

if TYPE_CHECKING:
    from mgekit.graph.interpreter import Context
    from mgekit.graph.nodes import Operator, Var


class Rules:
    """The rules of one type of operator.

    A subclass defines `shapes`, and `kernel` or `decompose`; the rest is optional. Each method
    receives the operator and then its inputs as separate arguments, and returns one result or, for
    several outputs, a list. `kernel`, `decompose`, `gradient` and `lower` may return
    `NotImplemented` for the forms of the operator that another rule handles.

    Example shapes may differ from the shapes at run time. Only `kernel` and `lower` may rely on
    `dims`; `decompose` and `gradient` should compute dimensions in the graph, with `shape_of`.
    """

    #: False if running the operator twice is not the same as running it once: it draws random
    #: numbers, keeps state or calls the host. It is then never folded or merged.
    pure = True
    #: Whether inference may run the kernel on small known inputs, to propagate shape arithmetic.
    #: Set it only if the work is bounded by the sizes of the inputs and outputs.
    infers_values = False
    #: Whether its `data` is a tensor for each output, as for an input or a weight.
    holds_tensors = False
    #: Whether its output is an input of the model.
    is_input = False
    #: Whether it only selects and rearranges the elements of its data inputs, so that it commutes
    #: with an elementwise conversion such as quantization.
    is_data_movement = False
    #: Whether a rounding error in an input reaches the output without being averaged out.
    propagates_error = False
    #: Whether it rounds float32 values to a quantization grid, as FakeQuant does.
    is_fake_quantizer = False
    #: Whether it interpolates or filters pixels, so that uint8 results may differ by one level.
    interpolates_pixels = False

    def dtypes(self, op: Operator[Any], *inputs: Any, **_: Any) -> Any:
        """Infer the dtype of each output, and so their count. The inputs' ranks may be unknown.

        Args:
            op: The operator.
            *inputs: Its input variables.
        """
        return op.config.output_dtype or op.inputs[0].dtype

    def shapes(self, op: Operator[Any], *inputs: Any, **_: Any) -> Any:
        """Infer the shape (a tuple) of each output. Raises `GraphError` for invalid inputs.

        Args:
            op: The operator.
            *inputs: Its input variables, whose `dims` may contain symbols.
        """
        raise UnknownSize

    def values(self, op: Operator[Any], *inputs: Any, **_: Any) -> Any:
        """Infer the outputs' values, as far as possible, when some input is not fully known.

        Each result is a `Tensor`, an array (of dtype object if it contains symbols) or None.
        """
        return None

    def kernel(self, op: Operator[Any], *arrays: Any, **_: Any) -> Any:
        """Compute with NumPy, leaving the arguments unchanged.

        The results are cast to the outputs' dtypes.

        Args:
            op: The operator.
            *arrays: The values of its inputs, with half precision as float32.
        """
        return NotImplemented

    def run(self, op: Operator[Any], arrays: Sequence[Array], context: Context) -> Any:
        """Override this instead of `kernel` to receive the context and unconverted arrays."""
        return self.kernel(op, *convert_kernel_inputs(op, arrays))

    def is_random(self, op: Operator[Any]) -> bool:
        """Whether the outputs of `op` depend on random numbers."""
        return False

    def get_discontinuous_inputs(self, op: Operator[Any]) -> Sequence[Var]:
        """The inputs of `op` in which its result has a discontinuity or a pole.

        No pass may change how those inputs are rounded.
        """
        return ()

    def is_host_operator(self, op: Operator[Any]) -> bool:
        """Whether `op` has a side effect that no back end supports, so it ends a partition.

        `run` then receives the unspecialized operator, so it cannot rely on `dims`, and its
        exceptions propagate unchanged.
        """
        return False

    def decompose(self, op: Operator[Any], *inputs: Any, **_: Any) -> Any:
        """Build the outputs from other operators.

        Args:
            op: The operator.
            *inputs: Its input variables.
        """
        return NotImplemented

    def gradient(self, op: Operator[Any], *output_gradients: Any, **_: Any) -> Any:
        """The gradient of each input, with that input's shape, or None where it is zero.

        Trailing inputs may be omitted.

        Args:
            op: The operator.
            *output_gradients: The gradient of each output, or None for one that is not used.
        """
        return NotImplemented

    def lower(self, op: Operator[Any], *emitter_and_values: Any, **_: Any) -> Any:
        """`lower(op, g, *values)` writes ONNX nodes to the `Emitter` g.

        The results are cast to the outputs' dtypes. Raise `UnsupportedError` to report a reason.
        """
        return NotImplemented

    def copy_data(self, op: Operator[Any], inputs: Sequence[Var]) -> tuple[Any, dict[Var, Var]]:
        """Return the `data` of a copy on `inputs`, and the mapping of its subgraph's variables."""
        return op.data, {}

    def get_subgraph_operators(self, op: Operator[Any]) -> Sequence[Operator]:
        """The operators of the subgraph of `op`, such as the body of a Loop."""
        return ()

    def has_rule(self, rule: str) -> bool:
        return getattr(type(self), rule) is not getattr(Rules, rule)


class Opaque(Rules):
    """The rules of an unknown operator, which can be loaded, displayed and saved but not run."""

    pure = False

    def dtypes(self, op: Operator[Any], *inputs: Var) -> list[DType]:
        return [op.config.output_dtype or UNKNOWN] * len(op.names or [None])

    def describe_requirement(self, op: Operator[Any]) -> str:
        """Describe the runtime or plug-in that running `op` would require."""
        return "mgekit does not know this operator"

    def kernel(self, op: Operator[Any], *arrays: Array) -> Any:
        raise UnsupportedError(f"{op.type}: {self.describe_requirement(op)}")


REGISTRY: dict[str, Rules] = {}
_OPAQUE = Opaque()


def register[RulesClass: type[Rules]](*types: str) -> Callable[[RulesClass], RulesClass]:
    """Class decorator: register the rules for `types`, by default the class's own name."""

    def register_class(cls: RulesClass) -> RulesClass:
        for name in types or [cls.__name__]:
            if name in REGISTRY:
                raise GraphError(f"the operator {name} is already registered")
            REGISTRY[name] = cls()
        return cls

    return register_class


def load_all_rules() -> dict[str, Rules]:
    """Register every operator family, and return the registry."""
    for provider in RULE_PROVIDERS:
        provider()
    return REGISTRY


def get_rules(type: str) -> Rules:
    return REGISTRY.get(type) or load_all_rules().get(type, _OPAQUE)


def as_list(result: Any) -> list[Any]:
    """Normalize a rule's result to a list with one entry for each output."""
    return result if isinstance(result, list) else [result]


def convert_kernel_inputs(op: Operator, arrays: Sequence[Any]) -> list[Array]:
    """Convert the input values of `op` for its kernel: half precision becomes float32."""
    pairs = zip(op.inputs, arrays)
    return [x.astype("float32", copy=False) if var.dtype.is_float else x for var, x in pairs]
