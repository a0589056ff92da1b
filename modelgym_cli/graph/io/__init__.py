"""Reads and writes ONNX files, leaving their weights on disk."""
