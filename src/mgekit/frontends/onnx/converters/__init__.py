"""The converters, one file for each family of ONNX's operators. Importing this registers them."""

from mgekit.frontends.onnx.converters import (  # noqa: F401
    bitwise_ops,
    control_flow_ops,
    conv_pool_ops,
    detection_ops,
    elementwise_ops,
    indexing_ops,
    linalg_ops,
    normalization_ops,
    quantization_ops,
    random_ops,
    recurrent_ops,
    reduction_ops,
    resize_ops,
    sampling_ops,
    sequence_ops,
    shape_ops,
    signal_ops,
    slicing_ops,
    sorting_ops,
)
