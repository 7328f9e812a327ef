"""INT8 and FP8 as standard ONNX Q/DQ: where the pairs go, their ranges, and the search for a mix."""
