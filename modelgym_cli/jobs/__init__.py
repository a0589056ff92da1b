"""Runs a step in a process of its own: `runner` is the parent's side, and `worker` the child's."""
