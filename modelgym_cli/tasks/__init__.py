"""Turns a model's outputs into answers, with one file for each task."""
