"""Holds TensorRT's limits apart from the rules, so that `inspect` can read them without loading those."""

LARGEST_TOP_K = 3840
