"""Loads and runs a TensorRT plan."""
