"""Compiles an ONNX file into a TensorRT plan."""
