"""What the supervisor needs to know about a worker that has died."""

import mmap
import os
from pathlib import Path

_SIZE = 512
# The first byte is a flag. The rest holds a task's description, ended by a zero byte.
_JSON_WRITTEN = 0
_TASK_START = 1
_LONGEST_PATH = 4096


class WorkerStatus:
    """A few bytes of memory that a forked worker writes, and that its parent can still read after a crash."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _SIZE)
        self._output = mmap.mmap(-1, _LONGEST_PATH)

    @property
    def json_written(self) -> bool:
        """Whether stdout already holds its one JSON document."""
        return bool(self._memory[_JSON_WRITTEN])

    @json_written.setter
    def json_written(self, written: bool) -> None:
        self._memory[_JSON_WRITTEN] = written

    @property
    def task(self) -> str:
        """The description of the task in progress. It is empty between tasks."""
        text, _, _ = self._memory[_TASK_START:].partition(b"\0")
        return text.decode(errors="ignore")

    @task.setter
    def task(self, description: str) -> None:
        room = _SIZE - _TASK_START - 1
        text = description.encode(errors="replace")[:room] + b"\0"
        self._memory[_TASK_START : _TASK_START + len(text)] = text

    @property
    def growing_output(self) -> Path | None:
        """An output whose temporary file grows for as long as the work lasts, and so is too large to leave behind."""
        name, _, _ = self._output[:].partition(b"\0")
        return Path(os.fsdecode(name)) if name else None

    @growing_output.setter
    def growing_output(self, path: Path) -> None:
        self._output[:] = os.fsencode(path)[:_LONGEST_PATH].ljust(_LONGEST_PATH, b"\0")


# Made on import, which is before the fork, so that both processes have the same memory.
worker_status = WorkerStatus()
