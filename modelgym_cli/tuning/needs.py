"""Says which files each of a search's jobs reads and writes, so that it can run on a cluster."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from modelgym_cli.api import inputs
from modelgym_cli.jobs.job import Job
from modelgym_cli.jobs.needs import Needs
from modelgym_cli.jobs.pools import Pool

_ON_ANY_NODE = ("export", "command", "reference", "sensitivity")
# The argument that names what a step writes.
_OUTPUT = {"export": "output", "reference": "outputs", "build": "engine"}


def needs_of(job: Job, pool: Pool) -> Needs:
    """Return the needs of a job in a search for this pool's GPU."""
    if job.step == "command":
        # A search's only command is `export MODEL ... --output=FILE`.
        _, model, *_, output = job.arguments["words"]
        return Needs(inputs={model: inputs.of_model(model)}, outputs=[output.removeprefix("--output=")])
    finders: dict[str, Callable[[str], list[Path]]] = {
        "model": inputs.of_model if job.step == "export" else inputs.of_onnx,
        "engine": inputs.of_engine,
        "inputs": inputs.of_path,
        "outputs": inputs.of_path,
        "calib_data": inputs.of_path,
        "data": partial(inputs.of_labelled, column=job.arguments.get("reading", {}).get("column")),
        "processor": inputs.of_processor,
        "metric": inputs.of_metric,
    }
    output = _OUTPUT.get(job.step)
    files: dict[str, list[Path]] = {}
    for key, name in _texts(job.arguments):
        if key in finders and key != output:
            files.setdefault(name, []).extend(finders[key](name))
    return Needs(
        inputs=files,
        outputs=[job.arguments[output]] if output else [],
        pool=None if job.step in _ON_ANY_NODE else pool,
        is_alone=job.step == "time",
    )


def _texts(arguments: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each text with its key, at any depth."""
    for key, value in arguments.items():
        if isinstance(value, Mapping):
            yield from _texts(value)
        elif isinstance(value, str):
            yield key, value
