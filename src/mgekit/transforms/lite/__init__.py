"""Optimization of a graph for MegEngine Lite, with a result that can still be saved.

The graph is normalized to unfused NCHW operators and fused again, with the subset of the
simplifier's rules whose results MegEngine can load. Regions of it are then converted to float16 or
to a packed layout, and the last pass works around a bug in MegEngine's kernels.
"""

from collections.abc import Callable
from functools import partial

from mgekit.errors import InputError
from mgekit.graph.model import Model
from mgekit.graph.nodes import Var
from mgekit.graph.pass_pipeline import run_pipeline
from mgekit.transforms.lite import (
    arithmetic_workarounds,
    channel_packing,
    float16_conversion,
    layer_fusion,
    loadable_rules,
)

PRECISIONS = ("float32", "float16")
LAYOUTS = ("nchw", *channel_packing.LAYOUTS)


def optimize(
    model: Model,
    *,
    precision: str = "float32",
    compute: str = "float32",
    layout: str = "nchw",
    fuse: bool = True,
) -> Model:
    """Optimize a model for MegEngine Lite: the counterpart of `optimize_for_inference`.

    Constants and BatchNorm are folded. Inputs and outputs keep their names, dtypes and layouts,
    and the result accepts every shape that the model accepted. Quantized layers stay quantized.

    Args:
        model: The model to optimize. It is not modified.
        precision: The dtype of the stored weights. "float16" halves their size.
        compute: The dtype of the layers' arithmetic. "float16" requires that `precision` too. It
            is faster on ARMv8.2 and on GPUs, but far slower on x86.
        layout: The layout between convolutions. "nchw44" suits ARM, "nchw44-dot" int8 on ARMv8.2,
            and "nchw88" x86 or float16 arithmetic. "nchw" unpacks a packed model.
        fuse: If False, the result has no float ConvBias or fused Elemwise mode, for compilers that
            reject them.

    Raises:
        InputError: An option has an invalid value.
        UnsupportedError: The model is a training graph.
    """
    if not isinstance(model, Model):
        raise InputError(f"model must be a Model, got {type(model).__name__}; see mgekit.load")
    check_choice("precision", precision, PRECISIONS)
    check_choice("compute", compute, PRECISIONS)
    check_choice("layout", layout, LAYOUTS)
    if (precision, compute) == ("float32", "float16"):
        raise InputError("compute='float16' requires precision='float16', got precision='float32'")

    graph = layer_fusion.SymbolicShapeGraph(model)
    unfused_types = ["Linear", "Deconvolution"] + ([] if fuse else ["ConvBias"])
    # Each pass, with whether the options enable it.
    pipeline: list[tuple[Callable[[list[Var]], list[Var]], bool]] = [
        (normalize_operators, True),
        (partial(loadable_rules.unfuse_biases, types=unfused_types), True),
        (fuse_activations, fuse),
        (fuse_multiply_adds, fuse),
        (convert_arithmetic_to_float16, compute == "float16"),
        (partial(convert_to_packed_layout, layout=layout), layout != "nchw"),
        (float16_conversion.convert_weights_to_float16, precision == "float16"),
        (arithmetic_workarounds.copy_strided_operands, True),
    ]
    passes = [function for function, is_enabled in pipeline if is_enabled]
    return graph.restore_model(run_pipeline("optimize", passes, graph.outputs))


def normalize_operators(outputs: list[Var]) -> list[Var]:
    return loadable_rules.simplify_outputs(
        outputs, layer_fusion.NORMALIZATION_RULES, layer_fusion.is_normalized
    )


def fuse_activations(outputs: list[Var]) -> list[Var]:
    return loadable_rules.simplify_outputs(
        outputs, layer_fusion.create_activation_fusion_rules("RELU", "SIGMOID", "H_SWISH", "TANH")
    )


def fuse_multiply_adds(outputs: list[Var]) -> list[Var]:
    return loadable_rules.simplify_outputs(outputs, {layer_fusion.fuse_multiply_add: ["ADD"]})


def convert_arithmetic_to_float16(outputs: list[Var]) -> list[Var]:
    return loadable_rules.simplify_outputs(
        float16_conversion.Float16Converter().convert_graph(outputs), {}
    )


def convert_to_packed_layout(outputs: list[Var], layout: str) -> list[Var]:
    return loadable_rules.simplify_outputs(
        channel_packing.PackedLayoutConverter(layout).convert_graph(outputs), {}
    )


def check_choice(option: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{option} must be one of {', '.join(choices)}, got {value!r}")
