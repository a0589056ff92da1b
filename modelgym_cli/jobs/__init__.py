"""Runs a step in a process of its own: `runner` is the parent's side, and `worker` the child's.

On a Ray cluster, `cluster_runner` is the driver's side, and `node_task` puts a runner to work on a node.
"""
