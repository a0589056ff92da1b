"""What the supervisor needs to know about a worker that has died."""

import mmap

_SIZE = 512
# The first byte is a flag. The rest holds a task's description, ended by a zero byte.
_JSON_WRITTEN = 0
_TASK_START = 1


class WorkerStatus:
    """A few bytes of memory that a forked worker writes, and that its parent can still read after a crash."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _SIZE)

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


# Made on import, which is before the fork, so that both processes have the same memory.
worker_status = WorkerStatus()
