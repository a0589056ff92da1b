"""Reads facts from a graph: its signature, shapes, weight layers and attention blocks."""
