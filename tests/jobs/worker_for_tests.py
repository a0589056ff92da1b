"""A worker with a step for each way in which a job can end. Each step first notes its name in the file `started`."""

import errno
import functools
import logging
import os
import signal
import time
import warnings
from pathlib import Path

from modelgym_cli import progress
from modelgym_cli.errors import InputError
from modelgym_cli.jobs.worker import serve


def succeed(value=None):
    return {"value": value}


def chatter():
    print("from Python")
    os.write(1, b"from native code\n")
    warnings.warn("a warning", stacklevel=1)
    logging.getLogger("modelgym_cli").warning("a logged warning")
    return {"value": 1}


def crash():
    with progress.task("Building"):
        with progress.task("Calibrating"):
            pass
        os.kill(os.getpid(), signal.SIGFPE)


def get_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    time.sleep(600)


def refuse():
    raise InputError("That is wrong.", "Do this.")


def run_out_of_memory():
    raise MemoryError


def run_out_of_disk():
    raise OSError(errno.ENOSPC, "No space left on device", "m.engine")


def raise_unexpectedly():
    raise KeyError("oops")


def noted(step):
    @functools.wraps(step)
    def run(**arguments):
        with Path("started").open("a") as file:
            print(step.__name__, file=file)
        return step(**arguments)

    return run


STEPS = (succeed, chatter, crash, get_killed, hang, refuse, run_out_of_memory, run_out_of_disk, raise_unexpectedly)

if __name__ == "__main__":
    serve({step.__name__: noted(step) for step in STEPS})
