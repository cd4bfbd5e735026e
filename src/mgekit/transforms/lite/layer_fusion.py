"""Normalization of a graph to unfused NCHW operators, and fusion into those of MegEngine Lite."""

from dataclasses import replace

from mgekit import params
from mgekit.dtypes import FLOAT32
from mgekit.errors import UnsupportedError
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.rewrite import rewrite, walk_operators
from mgekit.graph.shapes import Symbol
from mgekit.operators.conv.geometry import convert_param
from mgekit.operators.core import arithmetic as a
from mgekit.operators.core.tensors import resize_input
from mgekit.transforms.lite import loadable_rules
from mgekit.transforms.passes import RewriteScope, activation_rules, matmul_rules, view_rules
from mgekit.transforms.passes.pattern_matching import (
    RuleSet,
    create_rule_set,
    get_scalar_value,
    mark_inexact,
)

#: The results of these depend on weights that folding would change or remove.
_TRAINING_OPERATORS = {"AddUpdate": "updates its weights", "VirtualGrad": "computes a gradient"}
_UNPACKED_FORMATS = ("NCHW", "NCDHW", "DEFAULT")
_TYPES_WITH_FORMAT = (
    "Convolution",
    "ConvBias",
    "ConvolutionBackwardData",
    "Pooling",
    "AdaptivePooling",
)


class SymbolicShapeGraph:
    """A model with symbolic input dimensions, so that no pass specializes on the example shapes."""

    def __init__(self, model: Model) -> None:
        for op in walk_operators(model.operators):
            if op.type in _TRAINING_OPERATORS:
                raise UnsupportedError(
                    "expected an inference graph, but the model "
                    f"{_TRAINING_OPERATORS[op.type]} in {op!r}; "
                    "select the inference subgraph with mgekit.extract"
                )
        symbolic_inputs = {
            x: resize_input(x, [Symbol() for _ in x.shape]) for x in model.inputs if x.shape
        }
        self._model, self._examples = model, {new: old for old, new in symbolic_inputs.items()}
        #: Maps the variables of the model to those with symbolic dimensions.
        self.mapping = rewrite(model.outputs, symbolic_inputs)
        self.outputs = [self.mapping[var] for var in model.outputs]

    def restore_model(self, outputs: list[Var]) -> Model:
        """A model that has `outputs`, and the inputs, names and metadata of the original."""
        mapping = rewrite(outputs, self._examples)
        return self._model.apply_mapping(
            {old: mapping[y] for old, y in zip(self._model.outputs, outputs)}
        )


def is_normalized(op: Operator) -> bool:
    """False for the operators that normalization decomposes: fused, packed and BatchNorm."""
    if op.type in (*_TYPES_WITH_FORMAT, "MatrixMul") and op.param.format not in _UNPACKED_FORMATS:
        return False
    if op.type in ("Convolution", "ConvBias") and op.param.mode == "CONVOLUTION":
        return False
    match op.type:
        case "BatchNorm":
            return bool(op.param.fwd_mode != "INFERENCE")
        case "ConvBias":
            return not op.inputs[0].dtype.is_float
        case "Elemwise":
            is_fused = op.param.mode.startswith("FUSE_") or op.param.mode == "RELU6"
            return not (is_fused and op.output.dtype == FLOAT32)
        case "Resize":
            return op.param.format in ("NCHW", "NHWC")
    return op.type != "RelayoutFormat"


#: After these, scales and shifts are folded into layers, and each activation is one operator.
NORMALIZATION_RULES: RuleSet = {
    **loadable_rules.CLEANUP_RULES,
    **loadable_rules.FOLDING_RULES,
    **create_rule_set(
        activation_rules.fuse_relu,
        activation_rules.fuse_clip,
        activation_rules.fuse_prelu,
        activation_rules.fuse_hard_sigmoid,
        activation_rules.fuse_hard_swish,
        activation_rules.fuse_hard_sigmoid_after_bias,
        activation_rules.fuse_gelu,
        activation_rules.decompose_exact_hard_activation,
        matmul_rules.convert_matmul_to_linear,
        view_rules.sink_transpose,
        view_rules.sink_reshape,
    ),
}


def fuse_activation_into_convolution(op: Operator, scope: RewriteScope) -> Var | None:
    (x,) = op.inputs
    if x.dtype != FLOAT32 or not scope.is_single_use(x, "Convolution", "ConvBias"):
        return None
    param = convert_param(x.owner.param, params.ConvBias)
    if param.nonlineMode != "IDENTITY":
        return None
    return apply("ConvBias", x.owner.inputs, replace(param, nonlineMode=op.param.mode))


def decompose_clip(op: Operator, scope: RewriteScope) -> Var | None:
    """Lite has no fast kernel for CLIP, and the RELU of a ReLU6 can fuse with a convolution."""
    x, low, high = op.inputs[0], get_scalar_value(op.inputs[1]), get_scalar_value(op.inputs[2])
    if x.dtype != FLOAT32 or low is None or high is None or not low <= high:
        return None
    return (
        a.minimum(a.maximum(x, low) if low else a.relu(x), high)
        if x.dims == op.output.dims
        else None
    )


@mark_inexact
def fuse_multiply_add(op: Operator, scope: RewriteScope) -> Var | None:
    """MegEngine's FUSE_MUL_ADD3 kernel requires an addend with the shape of one factor."""
    for product, addend in (op.inputs, op.inputs[::-1]):
        factors = product.owner.inputs if scope.is_single_use(product, "MUL") else ()
        if product.dtype == FLOAT32 and any(x.dims == addend.dims for x in factors):
            return a.elemwise("FUSE_MUL_ADD3", *factors, addend)
    return None


def create_activation_fusion_rules(*modes: str) -> RuleSet:
    """The rules that fuse the activations in `modes` with their producers."""
    return {
        decompose_clip: ["CLIP"],
        fuse_activation_into_convolution: [mode for mode in modes if mode != "TANH"],
        loadable_rules.fuse_add_activation: modes,
    }
