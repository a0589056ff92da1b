"""Decides what is done to a graph, and in which order."""
