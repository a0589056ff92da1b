"""Calibration tables: every format in, TensorRT's own out."""
