"""Puts fp16, bf16, INT8 and FP8 into a graph."""
