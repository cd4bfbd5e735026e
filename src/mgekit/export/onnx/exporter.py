"""Export to ONNX."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from mgekit.errors import InputError, UnsupportedError
from mgekit.export.onnx import tensorrt
from mgekit.export.onnx.barriers import add_barriers
from mgekit.export.onnx.float16_weights import has_float16_weights, store_weights_in_float16
from mgekit.export.onnx.float_layers import keep_float_layers
from mgekit.export.onnx.opset_downgrade import downgrade_opset
from mgekit.export.onnx.protobuf import pb
from mgekit.export.onnx.qdq import canonicalize_qdq_layers
from mgekit.export.onnx.serialize import IR_VERSIONS, ExternalDataStore, serialize_graph
from mgekit.export.pipeline import GraphPass, IRPass, Target, lower_model, simplify_graph
from mgekit.export.quantization_passes import canonicalize_fake_quantizers
from mgekit.graph.input_shapes import Shapes
from mgekit.graph.model import Model
from mgekit.transforms.quantization_params import has_qdq_form
from mgekit.transforms.respecialize import respecialize_if_required

if TYPE_CHECKING:
    import onnx

_DEFAULT_OPSET = 20


def to_onnx(
    model: Model, *, shapes: Shapes | None = None, opset: int | None = None, exact: bool = False
) -> "onnx.ModelProto":  # noqa: UP037 (unquoted, it would break inspect.signature)
    """Convert the model to standard ONNX operators.

    Args:
        model: The model to export.
        shapes: Shapes by input name, with a string for each dynamic dimension. Any other input
            keeps its example shape.
        opset: The ONNX opset version, from 11 up. The default is 20.
        exact: Skip every rewrite that changes rounding, such as folding a BatchNorm.

    Raises:
        UnsupportedError: It lists every operator that the opset cannot express.
    """
    return export_onnx(respecialize_if_required(model, shapes), shapes, opset, exact=exact)


def create_target(opset: int, converts_fake_quantizers: bool = False) -> Target:
    """With `converts_fake_quantizers`, they become QuantizeLinear and DequantizeLinear nodes."""
    if opset not in IR_VERSIONS:
        raise UnsupportedError(
            f"opset must be from {min(IR_VERSIONS)} to {max(IR_VERSIONS)}, got {opset}"
        )
    graph_passes: list[GraphPass] = [simplify_graph]
    ir_passes: list[IRPass] = [keep_float_layers, add_barriers, downgrade_opset]
    if converts_fake_quantizers:
        graph_passes.insert(0, canonicalize_fake_quantizers)
        ir_passes.insert(0, canonicalize_qdq_layers)
    return Target(
        "ONNX", opset, graph_passes, ir_passes, check_nodes=lambda op, graph: downgrade_opset(graph)
    )


def export_onnx(
    model: Model,
    shapes: Shapes | None,
    opset: int | None,
    store: ExternalDataStore | None = None,
    exact: bool = False,
    runtime: str | None = None,
) -> onnx.ModelProto:
    """`to_onnx` without respecialization. `store` writes large constants as external data.

    `runtime` is as for `convert`.
    """
    converts_fake_quantizers = not exact and any(map(has_qdq_form, model.operators))
    if runtime not in (None, "tensorrt"):
        raise InputError(f"runtime must be 'tensorrt' or None for an ONNX target, got {runtime!r}")
    default_opset = tensorrt.DEFAULT_OPSET if runtime else _DEFAULT_OPSET
    target = create_target(default_opset if opset is None else opset, converts_fake_quantizers)
    if runtime:
        target = tensorrt.restrict_target(target, model)
    if has_float16_weights(model):
        target = replace(target, ir_passes=[*target.ir_passes, store_weights_in_float16])
    graph, inputs, outputs = lower_model(model, shapes, target, exact=exact)
    unranked = [name for name, var in zip(model.output_names, outputs) if var.shape is None]
    if unranked:
        raise UnsupportedError(
            f"ONNX cannot express an output whose rank is only known at run time: {unranked}"
        )
    input_names = [var.name or "" for var in inputs]
    output_names = _choose_output_names(model, input_names)
    return serialize_graph(pb.ModelProto(), graph, target.opset, input_names, output_names, store)


def _choose_output_names(model: Model, input_names: Sequence[str]) -> list[str]:
    """The model's output names, with a suffix on each one that an input has too."""
    used_names = {*input_names, *model.output_names}
    names = list(model.output_names)
    for index, name in enumerate(names):
        if name in input_names:
            while name in used_names:
                name += "_out"
            used_names.add(name)
            names[index] = name
    return names
