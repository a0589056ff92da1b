"""Holds one repair rule in each file. `graph/repair/registry.py` lists them in the order in which they run."""
