"""Post-training quantization to int8.

The graph is first normalized to quantizable layers, and cross-layer equalization balances their
channel ranges. A `QuantizationPlan` selects the operators that run in int8, calibration on the
samples selects the scales, `WeightRounder` rounds the weights, and a `QuantizedGraphBuilder` builds
the result. This package cannot import the runtime, so the caller passes a function that evaluates
tensors.
"""
