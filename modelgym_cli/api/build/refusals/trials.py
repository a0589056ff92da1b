"""Runs trial builds, each in a fork of this process, until the time is up."""

import multiprocessing
import os
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from modelgym_cli.errors import MgymError, Refusal
from modelgym_cli.jobs.process import die_with_parent

_CRASH = Refusal(lead="", cause="", hint="", is_crash=True)
# `poll` cannot wait for much longer.
_LONGEST_WAIT = 86400


class OutOfTime(Exception):
    """The time limit came before a trial's end."""


class Trials:
    """Trial builds that share a time limit. CUDA does not survive a fork, so only the trials may use it."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._deadline = time.monotonic() + seconds

    def refusal_of(self, build: Callable[[], object]) -> Refusal | None:
        """Return why a build fails, or None if it succeeds."""
        seconds_left = self._deadline - time.monotonic()
        if seconds_left <= 0:
            raise OutOfTime
        fork = multiprocessing.get_context("fork")
        receiver, sender = fork.Pipe(duplex=False)
        process = fork.Process(target=_report, args=(build, sender, os.getpid()))
        process.start()
        sender.close()
        try:
            if not receiver.poll(min(seconds_left, _LONGEST_WAIT)):
                raise OutOfTime
            refusal: Refusal | None = receiver.recv()
        except EOFError:
            refusal = _CRASH
        finally:
            process.kill()
            process.join()
            receiver.close()
        return refusal


def _report(build: Callable[[], object], sender: Connection, parent: int) -> None:
    die_with_parent(parent)
    try:
        build()
    except MgymError as error:
        sender.send(error.refusal or Refusal(lead="", cause=error.message, hint=error.hint))
    else:
        sender.send(None)
