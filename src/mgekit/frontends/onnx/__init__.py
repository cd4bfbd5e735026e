"""Import from ONNX.

`model_file` reads the file, `graph_importer` dispatches each node to its converter in
`converters`, the simplifier optimizes the resulting graph, and `example_shapes` assigns example
values to the symbolic dimensions.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx

import mgekit.frontends.onnx.converters  # noqa: F401  (registers every converter)
from mgekit.dtypes import DType
from mgekit.errors import FormatError, UnsupportedError
from mgekit.frontends.onnx import int8_tensors
from mgekit.frontends.onnx.dim_arithmetic import deduplicate_shape_reads
from mgekit.frontends.onnx.example_shapes import assign_example_shapes
from mgekit.frontends.onnx.graph_importer import GraphImporter
from mgekit.frontends.onnx.model_file import OnnxFile, OnnxSource
from mgekit.frontends.onnx.onnx_values import (
    OnnxValue,
    get_dtype_name,
    get_storage_dtype,
    require_supported_rank,
)
from mgekit.frontends.onnx.subgraph import OnnxSubgraph
from mgekit.graph.model import Model
from mgekit.graph.nodes import Var
from mgekit.graph.rewrite import rewrite_outputs, sort_topologically
from mgekit.graph.shapes import Dim, Shape, Symbol
from mgekit.operators.core import tensors
from mgekit.operators.core.shape import broadcast_to, reshape, shape_of
from mgekit.transforms.lite import arithmetic_workarounds, float16_conversion, loadable_rules

#: Exporters write these names for dynamic dimensions that are unrelated to each other.
_ANONYMOUS_DIM_NAMES = ("", "?", "None", "-1", "unk", "unknown")
_QUANTIZED_OP_TYPES = (
    "DequantizeLinear",
    "QLinearConv",
    "QLinearMatMul",
    "QGemm",
    "ConvInteger",
    "MatMulInteger",
)


@dataclass(frozen=True)
class InterfaceChange:
    """An input or output whose dtype or rank differs from the ONNX model's."""

    role: str  # "input" or "output"
    name: str
    onnx_dtype: str  # a NumPy name
    dtype: DType
    was_scalar: bool  # it had rank 0, and now has the shape (1,)

    def __str__(self) -> str:
        parts = [f"{self.onnx_dtype} became {self.dtype}"] * (self.dtype != self.onnx_dtype)
        parts += ["rank 0 became the shape (1,)"] * self.was_scalar
        return f"{self.role} {self.name!r}: {' and '.join(parts)}"


@dataclass(frozen=True)
class ImportResult:
    """An imported model, and the differences from the ONNX model to report to the user."""

    model: Model
    changes: tuple[InterfaceChange, ...]
    #: The inputs that no output depends on, which the model omits.
    unused_inputs: tuple[str, ...]
    #: The 64-bit and unsigned 32-bit dtypes whose arithmetic is checked for overflow at run time.
    narrowed: tuple[str, ...]
    #: Sentences that describe how int8 and float16 layers were imported.
    notes: tuple[str, ...]
    #: The input name and the axis of each dimension that the ONNX model declares dynamic.
    dynamic_axes: frozenset[tuple[str, int]]
    #: The part of the ONNX model that was imported, or None for all of it.
    subgraph: OnnxSubgraph | None = None


def from_onnx(source: OnnxSource, *, shapes: Mapping[str, Sequence[int]] | None = None) -> Model:
    """Import an ONNX file or `ModelProto`, using only operators that MegEngine 1.13.0 has.

    Symbolic dimensions stay dynamic. Int8 layers and float16 weights keep their dtypes.

    Args:
        source: A path, the bytes of a file, or an `onnx.ModelProto`. External data needs a path.
        shapes: Example shapes of inputs, by name.

    Raises:
        UnsupportedError: The message lists every node that MegEngine cannot express.
    """
    return import_onnx(source, shapes=shapes).model


def import_onnx(
    source: OnnxSource,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    from_tensors: Sequence[str] = (),
    to_tensors: Sequence[str] = (),
) -> ImportResult:
    """Import as `from_onnx` does, and also return the differences from the ONNX model.

    If the whole model is unsupported, or its import optimizes away a tensor in `from_tensors` or
    `to_tensors`, this imports only the subgraph between those.
    """
    file, subgraph = OnnxFile(source), OnnxSubgraph(from_tensors, to_tensors)
    if not subgraph.is_part_of(file.proto):
        return _import_file(file, shapes)
    with contextlib.suppress(UnsupportedError):
        result = _import_file(file, shapes)
        names = {var.name for op in result.model.operators for var in op.outputs}
        if names >= {*from_tensors, *to_tensors}:
            return result
    file.proto = subgraph.extract_from(file.proto)
    return replace(_import_file(file, shapes), subgraph=subgraph)


def _import_file(file: OnnxFile, shapes: Mapping[str, Sequence[int]] | None) -> ImportResult:
    graph = file.proto.graph
    weights = {tensor.name for tensor in graph.initializer}
    weights |= {tensor.values.name for tensor in graph.sparse_initializer}
    inputs = {
        info.name: _import_input(info, shapes or {})
        for info in graph.input
        if info.name not in weights
    }
    variables = {name: x.stored for name, x in inputs.items()}
    importer = GraphImporter(file)
    values = importer.import_main_graph(
        {name: x.wrap_result(x.stored, x.rank) for name, x in inputs.items()}
    )
    outputs = list(zip([info.name for info in graph.output], values))
    results = _simplify_outputs(
        [_import_output(name, value) for name, value in outputs], file.has_float16
    )
    results = _insert_shape_checks(results, list(variables.values()), importer.uses_static_dims)
    model = Model(results, names=[name for name, _ in outputs])
    model = assign_example_shapes(model, variables, shapes or {})

    used = {var.name for var in model.inputs}
    interface = [("input", name, value) for name, value in inputs.items() if name in used]
    interface += [("output", name, value) for name, value in outputs]
    changes = [
        InterfaceChange(role, name, value.dtype, get_storage_dtype(value.dtype), value.rank == 0)
        for role, name, value in interface
        if value.rank == 0 or get_storage_dtype(value.dtype) != value.dtype
    ]
    return ImportResult(
        model,
        tuple(changes),
        tuple(name for name in inputs if name not in used),
        tuple(sorted(importer.narrowed)),
        tuple(_describe_precision(file, model)),
        frozenset(
            (name, axis)
            for name, var in variables.items()
            for axis, dim in enumerate(var.dims)
            if isinstance(dim, Symbol)
        ),
    )


def _describe_precision(file: OnnxFile, model: Model) -> Iterator[str]:
    if any(node.op_type in _QUANTIZED_OP_TYPES for node in file.proto.graph.node):
        yield from int8_tensors.describe_int8_layers(model.operators)
    if file.has_float16:
        yield "Weights stay in float16, but the arithmetic is in float32; see compute=."


def _import_input(info: onnx.ValueInfoProto, shapes: Mapping[str, Sequence[int]]) -> OnnxValue:
    """Create an input with ONNX's static dimensions, and symbols for the dynamic ones."""
    name, tensor_type = info.name, info.type.tensor_type
    if not isinstance(name, str) or not name:
        raise FormatError(f"each graph input must have a non-empty UTF-8 name, got {name!r}")
    try:
        if not info.type.HasField("tensor_type"):
            raise UnsupportedError(f"expected a tensor_type, got {info.type.WhichOneof('value')}")
        if tensor_type.HasField("shape"):
            dims: Shape = tuple(map(_import_dim, tensor_type.shape.dim))
        elif name in shapes:
            dims = tuple(Symbol() for _ in shapes[name])
        else:
            raise UnsupportedError("the model declares no rank; pass an example shape in shapes=")
        require_supported_rank(len(dims))
        dtype = get_dtype_name(tensor_type.elem_type)
        return OnnxValue(tensors.input(name, get_storage_dtype(dtype), dims), dtype, len(dims))
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot import the input {name!r}: {error}") from None


def _import_dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return Symbol(None if dim.dim_param in _ANONYMOUS_DIM_NAMES else str(dim.dim_param))


def _import_output(name: str, value: object) -> Var:
    try:
        if not isinstance(value, OnnxValue):
            raise UnsupportedError("expected a tensor, got a sequence or an empty optional")
        return value.stored.astype(get_storage_dtype(value.dtype))
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot import the output {name!r}: {error}") from None


def _simplify_outputs(outputs: list[Var], has_float16: bool) -> list[Var]:
    """Simplify the graph while the inputs' `dims` are still ONNX's declared dimensions."""
    folding_rules = (
        {} if has_float16 else loadable_rules.FOLDING_RULES
    )  # folded weights would no longer fit float16
    outputs = loadable_rules.simplify_outputs(
        outputs,
        loadable_rules.CLEANUP_RULES
        | folding_rules
        | {int8_tensors.fuse_requantization: ["TypeCvt"]},
    )
    outputs = loadable_rules.unfuse_biases(
        deduplicate_shape_reads(outputs), ["ConvBias", "Deconvolution"]
    )
    outputs = loadable_rules.simplify_outputs(
        outputs, {loadable_rules.fuse_add_activation: ["RELU", "H_SWISH"]}
    )
    if has_float16:
        outputs = float16_conversion.convert_weights_to_float16(outputs, rounding=False)
    return arithmetic_workarounds.copy_strided_operands(
        arithmetic_workarounds.isolate_repeated_int32_terms(outputs)
    )


def _insert_shape_checks(
    outputs: list[Var], inputs: list[Var], uses_static_dims: bool
) -> list[Var]:
    """Make the graph reject input shapes that violate ONNX's declarations, if it relies on them.

    MegEngine accepts any shape for an input. A Broadcast to the declared shape fails for any other
    dimension but 1, and a Reshape back to the input's shape fails for that. Neither copies data.
    """
    used = {op.output for op in sort_topologically(outputs)}
    sources: dict[Dim | Shape, Var] = {}
    checked: dict[Var, Var] = {}
    for var in (var for var in inputs if var in used):
        has_shared_dim = any(dim in sources for dim in var.dims)
        target_shape = [
            dim if isinstance(dim, int) else sources.setdefault(dim, shape_of(var, axis))
            for axis, dim in enumerate(var.dims)
        ]
        if has_shared_dim or (
            uses_static_dims and any(isinstance(target_dim, int) for target_dim in target_shape)
        ):
            declared = broadcast_to(var, sources.get(var.dims, target_shape))
            checked[var] = reshape(declared, shape_of(var))
        else:
            sources[var.dims] = shape_of(var)
    return rewrite_outputs(outputs, checked)
