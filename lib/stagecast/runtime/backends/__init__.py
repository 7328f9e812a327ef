"""Builders and runners for PyTorch, ONNX Runtime and TensorRT."""
