"""From a module to the ONNX graph that ships: export, rewrites, precision and quantization."""
