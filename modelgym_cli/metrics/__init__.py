"""Scores results against a reference."""
