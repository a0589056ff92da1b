"""Rewrites that keep a graph's function and make TensorRT run it faster.

Each pass has a file, and three steps: match a pattern, look for a reason to decline, and rewrite.
`pipeline` orders the passes. `context`, `patterns`, `linear` and `rowwise` hold what they share.
"""
