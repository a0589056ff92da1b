"""Brings a file from anywhere into a form that the passes and TensorRT accept."""
