"""Export to TFLite, in builtin operators only.

Operators are lowered to the same IR as for ONNX. `translate_graph` converts its nodes to TFLite
operators by the rules in `converters`, and keeps images in NHWC. The passes in `list_tflite_passes`
then run on those.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from mgekit.dtypes import DType
from mgekit.errors import UnsupportedError
from mgekit.export.pipeline import lower_model
from mgekit.export.tflite import (
    flatbuffer_writer,
    folding,
    fusion,
    int8_io,
    integer_operators,
    micro,
    shape_checks,
)
from mgekit.export.tflite.layout_propagation import View, get_channels_last_order
from mgekit.export.tflite.target import TFLITE_TARGET, get_io_quantization
from mgekit.export.tflite.tflite_ir import (
    TFLiteTensor,
    add_operator,
    build_shape_tensor,
    cast_tensor,
    get_compute_dtype,
    sort_operators,
)
from mgekit.export.tflite.translate import translate_graph
from mgekit.graph.input_shapes import Shapes
from mgekit.graph.model import Model
from mgekit.graph.nodes import Var
from mgekit.graph.pass_pipeline import run_pipeline
from mgekit.graph.shapes import Dim, is_static
from mgekit.transforms.quantization_params import UINT8_OFFSET

#: Takes the outputs of a TFLite graph, and returns those of the rewritten graph.
type TFLitePass = Callable[[Sequence[TFLiteTensor]], Sequence[TFLiteTensor]]


class TFLiteExport(NamedTuple):
    content: bytes
    #: The numbers of convolutions and fully connected layers that compute in int8 and in float32.
    integer_layer_count: int
    float_layer_count: int


@dataclass(frozen=True, kw_only=True)
class TFLiteOptions:
    #: Whether the inputs and outputs of rank 4 have their channels last.
    nhwc: bool = False
    float16_weights: bool = False
    int8_io: bool = False
    #: Whether to write only what TFLite Micro runs.
    is_micro: bool = False


def export_tflite(model: Model, shapes: Shapes | None, **option_values: bool) -> TFLiteExport:
    """The keyword arguments are the fields of `TFLiteOptions`."""
    options = TFLiteOptions(**option_values)
    flatbuffer_writer.import_schema()  # report a missing package before any work
    graph, input_vars, _ = lower_model(model, shapes, TFLITE_TARGET)
    if options.is_micro and (dynamic := [x for x in input_vars if not is_static(x.dims)]):
        raise UnsupportedError(
            f"TFLite Micro requires static shapes, got {dynamic[0].dims} for {dynamic[0].name!r}"
        )
    tensors_and_views = [_create_input(var, options.nhwc) for var in input_vars]
    inputs = {str(var.name): x for var, (x, _) in zip(input_vars, tensors_and_views)}
    results = translate_graph(graph, [view for _, view in tensors_and_views])
    outputs: Sequence[TFLiteTensor] = [
        _create_output(x, var.dtype, options.nhwc) for x, var in zip(results, model.outputs)
    ]
    passes = list_tflite_passes(inputs, model.output_names, options)
    outputs = run_pipeline("TFLite operator", passes, outputs)
    assertions: Sequence[TFLiteTensor] = ()
    if not options.is_micro:  # which cannot resize an input
        outputs, assertions = shape_checks.add_shape_checks(list(inputs.values()), outputs)
    content = flatbuffer_writer.serialize_model(
        inputs,
        dict(zip(model.output_names, outputs)),
        assertions,
        _get_example_dims(model, input_vars),
    )
    dtypes = [op.outputs[0].dtype for op in sort_operators(outputs) if op.code in fusion.LAYERS]
    return TFLiteExport(content, len(dtypes) - dtypes.count("float32"), dtypes.count("float32"))


def list_tflite_passes(
    inputs: Mapping[str, TFLiteTensor], output_names: Sequence[str], options: TFLiteOptions
) -> list[TFLitePass]:
    """The passes over TFLite operators, in order."""
    passes: list[tuple[TFLitePass, bool]] = [
        (folding.fold_constant_operators, True),
        (micro.decompose_operators, options.is_micro),
        (fusion.fuse_biases_and_activations, True),
        (partial(int8_io.quantize_io, inputs, output_names), options.int8_io),
        (partial(micro.dequantize_unsigned_inputs, inputs), options.is_micro),
        (integer_operators.convert_to_int8, True),
        (micro.dequantize_unsigned_layers, options.is_micro),
        # TFLite Micro would dequantize the weights into RAM, and ignores per-channel scales.
        (integer_operators.store_weights_as_int8, not options.is_micro),
        (fusion.store_weights_as_float16, options.float16_weights),
        (fusion.unfuse_transposed_activations, True),
        (copy_aliased_outputs, True),
        (micro.split_concatenations, options.is_micro),
        (micro.check_kernels, options.is_micro),
    ]
    return [function for function, is_enabled in passes if is_enabled]


def _get_example_dims(model: Model, input_vars: Sequence[Var]) -> dict[Dim, int]:
    """Map each dynamic dimension to the model's example value where it first occurs."""
    example_dims: dict[Dim, int] = {}
    for original, var in zip(model.inputs, input_vars):
        for dim, example in zip(var.dims, original.shape or ()):
            example_dims.setdefault(dim, example or 1)
    return example_dims


def copy_aliased_outputs(outputs: Sequence[TFLiteTensor]) -> list[TFLiteTensor]:
    """Copy each output that is an input, a constant or a duplicate, as TFLite requires."""
    results: list[TFLiteTensor] = []
    for x in outputs:
        if x.op is None or x in results:
            x, params = (
                add_operator("RESHAPE", [x, build_shape_tensor(x.shape, x)], x.shape),
                x.quantization,
            )
            x.quantization = params
        results.append(x)
    return results


def _get_io_order(rank: int, nhwc: bool) -> tuple[int, ...]:
    return get_channels_last_order(4) if nhwc and rank == 4 else tuple(range(rank))


def _create_input(var: Var, nhwc: bool) -> tuple[TFLiteTensor, View]:
    """Return the input tensor of the file, and its value in a compute dtype."""
    dtype, params = var.dtype.storage_name, get_io_quantization(var.dtype)
    if var.shape is None or dtype == "complex64":
        raise UnsupportedError(
            f"a TFLite input must have a known rank and a real dtype, got {var!r}"
        )
    order = _get_io_order(var.ndim, nhwc)
    tensor = TFLiteTensor(dtype, tuple(var.dims[axis] for axis in order), quantization=params)
    if params:
        x = integer_operators.convert_signedness(tensor, "int8")
        return tensor, View(add_operator("DEQUANTIZE", [x], x.shape, "float32"), order)
    if var.dtype.is_quantized:
        return tensor, View(cast_tensor(tensor, "float32"), order) * var.dtype.scale
    return tensor, View(cast_tensor(tensor, get_compute_dtype(dtype)), order)


def _create_output(x: View, dtype: DType, nhwc: bool) -> TFLiteTensor:
    y, storage_dtype = x.to_layout(_get_io_order(x.rank, nhwc)), dtype.storage_name
    if params := get_io_quantization(dtype):
        y = add_operator("QUANTIZE", [y], y.shape, "int8")
        y.quantization = params.shift_zero_point(-UINT8_OFFSET if storage_dtype == "uint8" else 0)
        return integer_operators.convert_signedness(y, storage_dtype)
    return cast_tensor(y, storage_dtype)
