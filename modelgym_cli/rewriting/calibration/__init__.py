"""Measures a graph on samples, on the CPU."""
