"""Traits of ONNX operator types, which the passes over the lowered IR share."""

#: These change only the shape, and keep the order of the elements.
RESHAPES = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})
#: Each output element is an element of input 0.
UNARY_DATA_MOVEMENT = RESHAPES | {
    "DepthToSpace",
    "Expand",
    "Gather",
    "Slice",
    "Split",
    "Tile",
    "Transpose",
}
#: Each output element is an element of some input.
DATA_MOVEMENT = UNARY_DATA_MOVEMENT | {"Concat", "Pad"}
#: These commute with QuantizeLinear and DequantizeLinear on input 0, and ONNX Runtime moves the
#: two across them.
QUANTIZATION_INVARIANT = RESHAPES | {"MaxPool", "Slice", "Transpose"}

CONVOLUTIONS = frozenset({"Conv", "ConvTranspose"})
#: Input 1 of each is its weight.
LINEAR_LAYERS = CONVOLUTIONS | {"Gemm", "MatMul"}

#: The smallest change in an input of these can change the result by a finite amount.
DISCONTINUOUS = frozenset(
    {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Sign", "NonZero"}
    | {"ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "Floor", "Ceil", "Round", "If", "Loop"}
)
