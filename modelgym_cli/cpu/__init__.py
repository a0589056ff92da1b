"""Runs graphs on the CPU. This is the only code that imports ONNX Runtime."""
