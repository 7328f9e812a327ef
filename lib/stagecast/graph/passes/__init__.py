"""ONNX to ONNX. A rewrite takes a graph, changes it in place, and returns how many places it changed."""
