"""The driver's side of `run --ray`: cuts the samples into a local run's windows, and has workers answer them."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from modelgym_cli import progress
from modelgym_cli.api.pipeline.feeder import attempt
from modelgym_cli.api.pipeline.results import Results
from modelgym_cli.api.pipeline.windows import windows_of, with_warnings
from modelgym_cli.api.run.cluster_worker import ClusterWorker, ModelFacts, Reply, SampleFile
from modelgym_cli.api.run.portable_model import PortableModel
from modelgym_cli.data.audio import read_audio
from modelgym_cli.data.pixels.decoding import decode_image
from modelgym_cli.data.sources import Kind
from modelgym_cli.errors import MgymError
from modelgym_cli.jobs.cluster import connected
from modelgym_cli.jobs.map_workers import cpu_workers, gpu_workers
from modelgym_cli.jobs.pools import survey
from modelgym_cli.tensors.batching import chunks

_log = logging.getLogger(__name__)

# A bundle is one task of Ray's, which costs milliseconds. A window of texts is worth that, and other windows are small.
_WINDOWS_IN_A_BUNDLE = {Kind.TEXT: 1, Kind.AUDIO: 4}
_USUAL_WINDOWS = 8


class ClusterPipeline:
    """Has the part of `Pipeline` that `run` uses, for a model that workers hold."""

    def __init__(self, ask_workers: Callable[[Iterable[Any]], Iterator[Reply]]) -> None:
        self._ask_workers = ask_workers
        self._logged: set[str] = set()
        with progress.task("Waiting for a worker to load the model"):
            [facts] = self._replies([None])
        self._facts: ModelFacts = facts
        self.task = self._facts.task
        self.inputs = self._facts.inputs
        self.removed_inputs = self._facts.removed_inputs

    def results(self, samples: Iterable[Any], kind: Kind) -> Generator[Results, None, None]:
        """Yield each window's results, in order."""
        if kind in (Kind.IMAGES, Kind.AUDIO):
            samples = (attempt(partial(_read_file, kind), path) for path in samples)
        bundles = chunks(windows_of(samples, self._facts.window_size), _WINDOWS_IN_A_BUNDLE.get(kind, _USUAL_WINDOWS))
        finished = (results for reply in self._replies(bundles) for results in reply)
        yield from with_warnings(finished, self._facts.truncation_note)

    def _replies(self, bundles: Iterable[Any]) -> Iterator[Any]:
        """Yield the content of each reply, after repeating what its worker logged."""
        for reply in self._ask_workers(bundles):
            for level, message in reply.log:
                # Every worker says the same of the model.
                if message not in self._logged:
                    self._logged.add(message)
                    _log.log(level, "%s", message)
            if isinstance(reply.content, MgymError):
                raise reply.content
            yield reply.content


@contextmanager
def cluster_pipeline(
    address: str, path: Path, options: Mapping[str, Any], kind: Kind, output: Path
) -> Iterator[ClusterPipeline]:
    """Start the workers for a model, and yield once the first has loaded it. Leaving ends them."""
    model = PortableModel.of(path, options)
    start = partial(ClusterWorker, model, kind, output.suffix.lower(), _log.getEffectiveLevel())
    with connected(address) as ray:
        from modelgym_cli.jobs.ray_map import ordered_map  # It imports Ray.

        workers = gpu_workers(ray, model.gpu) if model.is_engine else cpu_workers(ray)
        survey(ray)  # This refuses a node with another mgym, which might form other batches.
        with ordered_map(workers, model.files, start) as ask_workers:
            yield ClusterPipeline(ask_workers)


def _read_file(kind: Kind, path: Path) -> SampleFile:
    try:
        return SampleFile(name=str(path), content=path.read_bytes())
    except OSError:
        # The decoder fails too, with the words that a local run's error record has.
        if kind is Kind.IMAGES:
            decode_image(path, channels=3)
        else:
            read_audio(path, rate=16_000)
        raise
