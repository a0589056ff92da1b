"""Proves an engine right, or says which stage is wrong."""
