"""Maps a stream of items over a pool of workers with Ray Data, in order and in bounded memory.

Ray Data's sources are files that every node can read, or values that the driver holds whole. A stream that only the
driver can read, such as its standard input, is neither. So the driver leaves each item in a mailbox until its result is
back, and the dataset's rows are the items' numbers. A task that Ray tries again finds its item still there.
"""

import asyncio
import itertools
import logging
import os
import pickle
import shutil
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from modelgym_cli.errors import MgymError, ToolError, UnavailableError, require
from modelgym_cli.files.outputs import scratch_folder
from modelgym_cli.jobs.failures import explain_failure
from modelgym_cli.jobs.map_workers import Workers
from modelgym_cli.jobs.parcels import Parcel, pack
from modelgym_cli.jobs.pools import working_nodes
from modelgym_cli.jobs.ray_noise import without_ray_data_log

_log = logging.getLogger(__name__)

Work = Callable[[Any], Any]

# While the model runs on one item, the next is being fetched and prepared.
_ITEMS_AT_ONCE = 2
# Results leave in order, so a worker needs more items than it has under way to stay busy behind a slower one.
_ITEMS_AHEAD = 6
# Ray Data would try for ever, even if the item itself is what crashes its worker.
_MOST_TRIES = 4
_NODE_LABEL = "ray.io/node-id"
_SECONDS_TO_CLEAN_UP = 10


class OrderedMap:
    """The driver's end of a running dataset."""

    def __init__(self, mailbox: Any, batches: Iterator[Any], most_ahead: int) -> None:
        self._mailbox = mailbox
        self._batches = batches
        self._most_ahead = most_ahead
        self._sent = self._received = 0
        self._workers: set[str] = set()

    def __call__(self, items: Iterable[Any]) -> Iterator[Any]:
        """Yield each item's result, or raise its error. A call must run to its end before the next one begins."""
        for item in items:
            # Ray leaves a reference inside a list as it is, so the bytes do not pass through the mailbox.
            self._mailbox.add.remote(self._sent, [ray.put(pickle.dumps(item))])
            self._sent += 1
            if self._sent - self._received == self._most_ahead:
                yield self._receive()
        while self._received < self._sent:
            yield self._receive()

    def _receive(self) -> Any:
        [row] = next(self._batches).to_pylist()
        if row["number"] != self._received:
            raise ToolError(
                f"Ray Data gave result {row['number']} where {self._received} was due.", "Try another version of Ray."
            )
        self._mailbox.remove.remote(self._received)
        self._received += 1
        if row["worker"] not in self._workers:
            self._workers.add(row["worker"])
            _log.debug("First result from %s.", row["worker"])
        result = pickle.loads(row["result"])
        if isinstance(result, _Failure):
            _log.debug("%s", result.traceback)
            raise result.error
        return result


@contextmanager
def ordered_map(workers: Workers, files: Mapping[Path, Path], start: Callable[[Path], Work]) -> Iterator[OrderedMap]:
    """Yield a map over a pool of workers, which end with the `with` block. It needs `cluster.connected`.

    Args:
        workers: The workers to ask for.
        files: The driver's files that each worker needs, by their place in its folder.
        start: What each worker calls once, with that folder. It then calls the result for each item, on two threads.
    """
    data = require("ray.data", "ray", "--ray")
    # The mailbox is not replaced if it dies, so it stays on the one node that the run cannot outlive anyway.
    here = _on_node(ray.get_runtime_context().get_node_id())
    with ExitStack() as cleanup:
        cleanup.enter_context(without_ray_data_log())
        mailbox = ray.remote(_Mailbox).options(**here).remote()
        cleanup.callback(ray.kill, mailbox)
        cleanup.callback(_remove_folders, mailbox)
        numbers = data.from_arrow(_row(number=0))
        _configure(numbers.context)
        results = numbers.map_batches(_numbers, fn_args=[mailbox], **here).map_batches(
            _Worker,
            fn_constructor_args=[mailbox, pack(files.items()), start, workers.has_gpu],
            batch_size=1,
            batch_format="pyarrow",
            compute=data.ActorPoolStrategy(
                size=workers.count,
                max_concurrent_calls_per_actor=_ITEMS_AT_ONCE,
                max_tasks_in_flight_per_actor=_ITEMS_AT_ONCE + 1,
                enable_true_multi_threading=True,
            ),
            num_cpus=1,
            num_gpus=int(workers.has_gpu),
            accelerator_type=workers.gpu_type,
        )
        batches = iter(results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0))
        cleanup.enter_context(closing(batches))
        try:
            yield OrderedMap(mailbox, batches, _ITEMS_AHEAD * workers.count)
        except RayError as error:
            _log.debug("Ray's error in full:", exc_info=error)
            raise UnavailableError(
                f"The cluster could not finish the work: {str(error).strip().splitlines()[-1]}",
                "Check that its nodes are up, and have this version of mgym. -v shows Ray's whole error.",
            ) from error


def _on_node(node: str) -> dict[str, Any]:
    return {"num_cpus": 0, "label_selector": {_NODE_LABEL: node}}


def _remove_folders(mailbox: Any) -> None:
    """Delete each worker's copy of the files. Ray Data kills its workers, so they cannot do that themselves."""
    # What this misses is deleted by the next step or run on that node.
    with suppress(RayError):
        folders = ray.get(mailbox.folders.remote(), timeout=_SECONDS_TO_CLEAN_UP)
        alive = {node["NodeID"] for node in working_nodes(ray)}
        remove = ray.remote(lambda folder: shutil.rmtree(folder, ignore_errors=True))
        tasks = [remove.options(**_on_node(node)).remote(folder) for node, folder in folders if node in alive]
        ray.wait(tasks, num_returns=len(tasks), timeout=_SECONDS_TO_CLEAN_UP)


def _configure(context: Any) -> None:
    context.execution_options.preserve_order = True
    # Each row becomes a block, and so a task, as soon as it exists.
    context.target_max_block_size = 1
    context.enable_progress_bars = False


class _Mailbox:
    """An actor that holds the items whose results the driver has yet to receive, and where the workers' files are."""

    def __init__(self) -> None:
        self._items: dict[int, Any] = {}
        self._tries: Counter[int] = Counter()
        self._removed = 0
        self._changed = asyncio.Condition()
        self._folders: list[tuple[str, Path]] = []

    async def add_folder(self, node: str, folder: Path) -> None:
        self._folders.append((node, folder))

    async def folders(self) -> list[tuple[str, Path]]:
        return self._folders

    async def add(self, number: int, item: Any) -> None:
        async with self._changed:
            self._items[number] = item
            self._changed.notify_all()

    async def wait_for(self, number: int) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: number in self._items or number < self._removed)

    async def take(self, number: int) -> tuple[Any, int]:
        """Return an item, and how often it has been taken."""
        self._tries[number] += 1
        return self._items[number], self._tries[number]

    async def remove(self, number: int) -> None:
        self._removed = max(self._removed, number + 1)
        del self._items[number], self._tries[number]


def _numbers(_: Any, mailbox: Any) -> Iterator[Any]:
    """Yield each item's number once it has come. If Ray runs this again, it skips the rows that it has already."""
    for number in itertools.count():
        ray.get(mailbox.wait_for.remote(number))
        yield _row(number=number)


@dataclass(frozen=True, kw_only=True)
class _Failure:
    """An error that travels as a result, so that it keeps its class and its place in the order."""

    error: MgymError
    traceback: str = ""


class _Worker:
    """An actor of the pool."""

    def __init__(self, mailbox: Any, files: Parcel, start: Callable[[Path], Work], has_gpu: bool) -> None:
        if not has_gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        self._mailbox = mailbox
        # It starts on a thread, so that an error or a crash in it falls on an item, which reports it or counts it.
        self._cleanup = ExitStack()
        self._work = ThreadPoolExecutor(1).submit(self._start, files, start)

    def __del__(self) -> None:
        self._cleanup.close()

    def _start(self, files: Parcel, start: Callable[[Path], Work]) -> Work:
        folder = self._cleanup.enter_context(scratch_folder())
        ray.get(self._mailbox.add_folder.remote(ray.get_runtime_context().get_node_id(), folder))
        files.unpack(folder.joinpath)
        return start(folder)

    def __call__(self, batch: Any) -> Any:
        [number] = batch["number"].to_pylist()
        [item], tries = ray.get(self._mailbox.take.remote(number))
        worker = f"process {os.getpid()} on node {ray.get_runtime_context().get_node_id()[:8]}"
        return _row(number=number, worker=worker, result=pickle.dumps(self._result(ray.get(item), tries)))

    def _result(self, item: bytes, tries: int) -> Any:
        if tries > _MOST_TRIES:
            message = f"A worker crashed or was killed {_MOST_TRIES} times on the same samples."
            return _Failure(error=ToolError(message, "It may lack memory. A run without --ray shows the cause."))
        try:
            return self._work.result()(pickle.loads(item))
        except MgymError as error:
            return _Failure(error=error, traceback=traceback.format_exc())
        except Exception as error:
            explained = explain_failure(error, "-v shows the worker's traceback.")
            return _Failure(error=explained, traceback=traceback.format_exc())


def _row(**columns: Any) -> Any:
    return require("pyarrow", "ray", "--ray").Table.from_pylist([columns])
