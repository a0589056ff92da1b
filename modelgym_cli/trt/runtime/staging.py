"""Copies an input into pinned memory, on several threads if it is large."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from modelgym_cli.tensors.feeds import Array

# More than three gained nothing on a batch of images.
_MOST_PARTS = min(3, os.cpu_count() or 1)
# A smaller part would not repay waking a thread.
_SMALLEST_PART_BYTES = 3 * 2**18
_copiers = ThreadPoolExecutor(4, thread_name_prefix="mgym-copy")


def stage(pinned: Array, array: Array) -> None:
    """Copy the array into pinned memory of the same shape."""
    parts = min(_MOST_PARTS, array.nbytes // _SMALLEST_PART_BYTES)
    if parts < 2 or not array.flags.c_contiguous:
        np.copyto(pinned, array)
        return
    target, source = pinned.reshape(-1), array.reshape(-1)
    step = -(-source.size // parts)
    copies = []
    try:
        for start in range(step, source.size, step):
            copies.append(_copiers.submit(np.copyto, target[start : start + step], source[start : start + step]))
    except RuntimeError:
        # Once the main thread has ended, the pool takes no more work, though other threads may go on running engines.
        step = source.size
    np.copyto(target[:step], source[:step])
    for copy in copies:
        copy.result()
