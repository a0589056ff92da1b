"""Prepares image files on every core.

Pillow releases the GIL while it decodes and resizes, but holds it to parse a header and to hand over the pixels. On
many cores that caps what threads can do, so in a long stream each thread passes its files to a process of its own.
These are not multiprocessing's processes, which would run the caller's script again, or fork a CUDA context.
"""

import os
import pickle
import select
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from modelgym_cli.api.pipeline.feeder import attempt
from modelgym_cli.data.images import PreparedImage
from modelgym_cli.errors import InputError, ToolError
from modelgym_cli.tensors.batching import chunks

Prepare = Callable[[Any], PreparedImage]

# Handing work to a thread holds the GIL, so a thread takes a few images at a time.
_IMAGES_A_TURN = 4
# A short stream would end before a process had started.
_TURNS_BEFORE_A_PROCESS = 8
# The child imports from where the parent does, and not from the working folder.
_START = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import _main; _main()"


class Decoders:
    """A thread for each core. With `use_processes`, a thread that has been busy for a while starts a process."""

    def __init__(self, prepare: Prepare, cores: int, *, use_processes: bool) -> None:
        self._prepare = prepare
        self._use_processes = use_processes
        # A process is idle while its thread waits for the GIL, so a few more keep every core busy.
        self._pool = ThreadPoolExecutor(
            cores + cores // 4 if use_processes else cores, thread_name_prefix="mgym-decode"
        )
        self._turns: dict[int, int] = {}
        self._processes: dict[int, _Process] = {}

    def prepare(self, samples: Sequence[Any]) -> list[PreparedImage | InputError]:
        """Return each sample's image, or why it is bad."""
        turns = self._pool.map(self._take_turn, chunks(samples, _IMAGES_A_TURN))
        return [image for turn in turns for image in turn]

    def close(self) -> None:
        """Wait for the work under way, and end the processes."""
        self._pool.shutdown()
        for process in self._processes.values():
            process.close()
        self._processes.clear()

    def _take_turn(self, samples: Sequence[Any]) -> list[PreparedImage | InputError]:
        are_files = all(isinstance(sample, str | bytes | os.PathLike) for sample in samples)
        process = self._own_process() if self._use_processes and are_files else None
        images = process.prepare(samples) if process and process.is_ready() else [None] * len(samples)
        # What a process could not read is tried here, where the caller may have added formats to Pillow.
        return [image or attempt(self._prepare, sample) for image, sample in zip(images, samples, strict=True)]

    def _own_process(self) -> "_Process | None":
        thread = threading.get_ident()
        self._turns[thread] = self._turns.get(thread, 0) + 1
        if self._turns[thread] == _TURNS_BEFORE_A_PROCESS:
            self._processes[thread] = _Process(self._prepare)
        return self._processes.get(thread)


class _Process:
    """The near end of `_serve`. Pixels come back through a file in memory, which is read without the GIL."""

    def __init__(self, prepare: Prepare) -> None:
        self._pixels = os.memfd_create("mgym-pixels")
        # Replies have a pipe of their own, since a library or a site's start-up hook may print.
        near_end, far_end = os.pipe()
        self._child = subprocess.Popen(
            [sys.executable, "-c", _START, str(self._pixels), str(far_end), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[self._pixels, far_end],
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the parent to handle. The child ends when its input does.
        )
        os.close(far_end)
        assert self._child.stdin
        self._requests, self._replies = self._child.stdin, os.fdopen(near_end, "rb")
        self._has_started = False
        _send(self._requests, prepare)

    def is_ready(self) -> bool:
        """Return whether the process has finished starting."""
        if not self._has_started and select.select([self._replies], [], [], 0)[0]:
            self._has_started = self._receive()
        return self._has_started

    def prepare(self, samples: Sequence[Any]) -> Sequence[PreparedImage | None]:
        """Return each file's image, or None where it could not be read."""
        files = [sample if isinstance(sample, bytes) else os.fspath(sample) for sample in samples]
        with suppress(BrokenPipeError):  # The missing reply says so.
            _send(self._requests, (os.getcwd(), files))  # noqa: PTH109
        images, sizes = self._receive()
        buffers = [np.empty(size, np.uint8).data for size in sizes]
        os.preadv(self._pixels, buffers, 0)
        prepared: list[PreparedImage | None] = pickle.loads(images, buffers=buffers)
        return prepared

    def close(self) -> None:
        """End the process."""
        self._child.kill()
        with suppress(BrokenPipeError):
            self._child.communicate()
        self._replies.close()
        os.close(self._pixels)

    def _receive(self) -> Any:
        try:
            return pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError):
            raise ToolError(
                f"A process that decodes images ended with code {self._child.wait()}.",
                "Check that the machine has memory to spare, and that Pillow can open the images.",
            ) from None


def _send(pipe: Any, message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _serve(pixels: int, replies: BinaryIO) -> None:
    requests = sys.stdin.buffer
    prepare = partial(attempt, pickle.load(requests))
    _send(replies, True)
    while True:
        folder, files = pickle.load(requests)
        os.chdir(folder)
        images = [None if isinstance(image, InputError) else image for image in map(prepare, files)]
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(images, protocol=5, buffer_callback=buffers.append)
        os.pwritev(pixels, [buffer.raw() for buffer in buffers], 0)
        _send(replies, (pickled, [buffer.raw().nbytes for buffer in buffers]))


def _main() -> None:
    with suppress(EOFError, BrokenPipeError):
        _serve(int(sys.argv[1]), os.fdopen(int(sys.argv[2]), "wb"))
