"""What a process that runs TensorRT needs from Linux: to end with its parent, and to have its death explained."""

import ctypes
import os
import signal

# This environment variable tells a job which process started it.
PARENT_VARIABLE = "MGYM_SEARCH_PID"
# A process leaves a job file of this name in a scratch folder for as long as that job could explain its crash.
LAST_WORDS = "if-it-crashes.json"
_PR_SET_PDEATHSIG = 1


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when its parent ends, even if by SIGKILL. This holds across exec."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    # The parent may have ended before the request was made.
    if os.getppid() != parent:
        os._exit(1)


def signal_name(number: int) -> str:
    """Return a name such as SIGSEGV, or the number for a signal that has none."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
