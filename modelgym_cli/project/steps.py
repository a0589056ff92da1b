"""Turns a target's settings into a command, and names it by the content of everything that it reads."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelgym_cli.api.identity import is_factory, model_identity, onnx_files
from modelgym_cli.api.inputs import of_labelled
from modelgym_cli.data.processor import Processor
from modelgym_cli.data.processor_paths import processor_paths
from modelgym_cli.files.digests import Digests, digest_of
from modelgym_cli.project.executor import Place, Step
from modelgym_cli.project.keys import Command, Settings
from modelgym_cli.project.reading import CHECKS, REFERENCES, TIMING_CACHE
from modelgym_cli.project.target import Target
from modelgym_cli.trt.sdk import sdk_stamp
from modelgym_cli.version import __version__

OUTPUTS = {"export": "model.onnx", "calibrate": "model.cache", "build": "model.engine"}


@dataclass(kw_only=True)
class Work:
    """How far a target has come in this run."""

    target: Target
    place: Place
    steps: dict[str, Step] = field(default_factory=dict)
    results: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    """The JSON document of each step that ran to its end."""
    ran: list[str] = field(default_factory=list)
    """The steps that could not be recalled."""
    problem: str | None = None

    @property
    def onnx(self) -> Path:
        """The model that the steps after an export read."""
        return self.output_of("export") if "export" in self.target.steps else Path(self.target.source)

    def output_of(self, command: str) -> Path:
        """Return the file that an earlier step made."""
        output = self.steps[command].makes
        assert output is not None
        return output


class Planner:
    """Makes the steps of one stage. It looks at each input once, however many targets share it."""

    def __init__(self, folder: Path, commands: Mapping[str, Command], digests: Digests, no_engine: bool) -> None:
        self._folder = folder
        self._commands = commands
        self._digests = digests
        self._no_engine = no_engine
        self._known: dict[tuple[str, Any], object] = {}

    def look_again(self) -> None:
        """Forget what the local inputs held, since time has passed. A Hub id keeps its commit for the whole run."""
        self._known = {key: content for key, content in self._known.items() if key[0] == "hub"}

    def step(self, command: str, work: Work) -> Step:
        """Return a target's next step. The steps before it must have passed."""
        settings = dict(work.target.steps[command])
        if command == "build" and "calibrate" in work.steps:
            settings["calib_table"] = work.output_of("calibrate")
        facts: list[object] = [command, __version__]
        facts.append({key: self._content(key, value) for key, value in settings.items() if key != TIMING_CACHE})
        if command == "export":
            words = [work.target.source]
            facts.append(self._reference(work.target.source, settings.get("revision")))
            if work.place.pool and str(facts[-1]).startswith(f"{work.target.source}@"):
                # A node asks the Hub for itself, and must get the commit that names this step.
                settings["revision"] = str(facts[-1]).rpartition("@")[2]
        else:
            words = [str(work.onnx)]
            facts.append(self._once("onnx", work.onnx))
        if command in CHECKS:
            words.append(str(work.output_of("build")))
            words += ["--no-engine"] if self._no_engine else []
            facts += [work.steps["build"].key, self._digests.of_file(work.output_of("build")), self._no_engine]
        if command == "eval":
            # Labelled data can name other files, such as the images that a table lists.
            facts.append(self._once("labelled", (settings["data"], settings.get("column"))))
        if command == "build":
            facts += self._machine(work.place, settings.get("sdk"))
        key = f"{command}-{digest_of(*facts)[:20]}"
        makes = self._folder / key / OUTPUTS[command] if command in OUTPUTS else None
        words += [f"--output={makes}"] if makes else []
        needs_gpu = command in ("build", *CHECKS)
        return Step(
            key=key,
            label=str(work.target.folder),
            words=(command, *words, *self._commands[command].words(settings)),
            gpu=work.place.gpu if needs_gpu else None,
            makes=makes,
            pool=work.place.pool if needs_gpu else None,
            paths=tuple(_paths(command, work, settings)),
        )

    def _machine(self, place: Place, sdk: str | None) -> list[object]:
        """Return what an engine owes to the machine that builds it."""
        if place.pool:
            return [place.pool.sdk_digest(sdk), place.gpu, place.pool.gpu_type]
        return [self._once("sdk", sdk), place.gpu]

    def _content(self, key: str, value: Any) -> object:
        if isinstance(value, tuple):
            return [self._content(key, item) for item in value]
        if isinstance(value, Path):
            return self._once("path", value)
        if key == "processor" and Path(value).is_absolute():
            return self._once("processor", value)
        if key in REFERENCES and (key != "metric" or is_factory(value)):
            name, _, revision = (value, "", "") if Path(value).is_absolute() else value.partition("@")
            return self._reference(name, revision or None)
        return value

    def _reference(self, name: str, revision: str | None) -> object:
        if is_factory(name):
            file, _, function = name.rpartition(":")
            return [self._once("path", Path(file)), file, function]
        return self._once("model", name) if Path(name).is_absolute() else self._once("hub", (name, revision))

    def _once(self, kind: str, what: Any) -> object:
        if (kind, what) not in self._known:
            self._known[kind, what] = self._look(kind, what)
        return self._known[kind, what]

    def _look(self, kind: str, what: Any) -> object:
        match kind:
            case "onnx":
                return self._digests.of_files(onnx_files(what))
            case "processor":
                return self._digests.of_files(processor_paths(Processor.locate(what, None, None)).values())
            case "labelled":
                path, column = what
                return self._digests.of_files(of_labelled(str(path), column))
            case "sdk":
                return digest_of(sdk_stamp(what))
            case "model":
                return model_identity(what, None, self._digests)
            case "hub":
                return model_identity(what[0], what[1], self._digests)
        return self._digests.of_path(what)


def _paths(command: str, work: Work, settings: Settings) -> Iterator[tuple[str, str]]:
    yield ("source", work.target.source) if command == "export" else ("onnx", str(work.onnx))
    if command in CHECKS:
        yield "engine", str(work.output_of("build"))
    for key, value in settings.items():
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(item, Path) or (key in REFERENCES and Path(item).is_absolute()):
                yield key, str(item)
