"""Adds a node to a cluster on loopback, as Ray's own `cluster_utils` does. Its argument is the fields of RayParams.

`ray start --address` cannot serve here: it always looks for this machine's route to 8.8.8.8.
"""

import json
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    node = Node(RayParams(**json.loads(sys.argv[1])), head=False)
    print("Ray runtime started.", flush=True)
    signal.pause()
