"""Exporters to ONNX, TFLite and PyTorch source."""
