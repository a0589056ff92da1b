"""Times a model on ONNX Runtime, TensorRT and PyTorch."""
