"""The optional transforms that a conversion applies between loading a model and writing it."""

from collections.abc import Callable

from mgekit.api.convert.conversion_options import ConversionOptions
from mgekit.api.convert.conversion_state import Conversion
from mgekit.api.convert.optimization_steps import optimize_model, quantize_model
from mgekit.api.convert.weight_replacement import replace_weights
from mgekit.graph.input_shapes import Shapes
from mgekit.graph.model import Model
from mgekit.verification import conversion_check
from mgekit.verification.onnx_runner import OnnxRunner

#: Returns a new model. A step that preserves the outputs verifies that with `run_check`.
type ConversionStep = Callable[[Conversion, Model, Shapes], Model]

#: The steps in order, each with the options that enable it.
STEPS: dict[ConversionStep, tuple[str, ...]] = {
    replace_weights: ("weights",),
    quantize_model: ("quantize", "calibrator", "keep_float", "granularity", "max_error"),
    optimize_model: ("optimize", "precision", "compute", "layout", "unfuse"),
}
OPTION_NAMES = tuple(name for names in STEPS.values() for name in names)


def select_steps(options: ConversionOptions) -> list[ConversionStep]:
    return [step for step, names in STEPS.items() if any(getattr(options, x) for x in names)]


def apply_steps(conversion: Conversion, model: Model, shapes: Shapes) -> Model:
    for step in select_steps(conversion.options):
        with conversion.source.prefix_errors():
            model = step(conversion, model, shapes)
    return model


def check_onnx_import(conversion: Conversion, model: Model) -> None:
    """Compare an ONNX source with its import, where the final result is not comparable with it."""
    if conversion.check and (imported := conversion.source.imported):
        with conversion.source.prefix_errors():
            onnx_source = OnnxRunner.from_file(conversion.source.content)
        if imported.subgraph:
            import onnx

            proto = onnx.ModelProto.FromString(onnx_source.proto.SerializeToString())
            proto = imported.subgraph.extract_from(proto)
            onnx_source = OnnxRunner(proto, onnx_source.data_directory)
        # The caller's inputs are for the model as it is written.
        inputs = conversion.override_options(inputs=None).create_check_inputs(model, {})
        check = conversion_check.create_import_check(onnx_source, model)
        conversion.run_check(check, onnx_source.input_shapes, inputs)
