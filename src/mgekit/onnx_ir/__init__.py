"""The lowered IR: ONNX nodes as Python objects, independent of the `onnx` package."""
