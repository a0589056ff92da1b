"""What a process that runs TensorRT needs from Linux: to end with its parent, and to have its death explained."""

import ctypes
import os
import signal

# Tells a job which process started it.
PARENT_VARIABLE = "MGYM_SEARCH_PID"
_PR_SET_PDEATHSIG = 1


def die_with_parent(parent: int) -> None:
    """Also when the parent is killed outright. It holds across exec."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
