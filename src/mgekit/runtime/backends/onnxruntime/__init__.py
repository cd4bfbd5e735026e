"""The ONNX Runtime back end, and the passes for its CPU kernels."""
