"""The errors that mgym raises, and helpers that word them. Each says what failed and what to do next."""

import difflib
import importlib
import json
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urlsplit

_DISTRIBUTION = "modelgym-cli"
_ROOT = Path(__file__).resolve().parents[1]
_NAMES_SHOWN = 12
_NODES_SHOWN = 3


class MgymError(Exception):
    """The base of every error that mgym raises on purpose.

    Args:
        message: What failed.
        hint: What to do next.
    """

    exit_code = 4
    """What the `mgym` command exits with when this error ends it."""
    refusal: "Refusal | None" = None
    """Set while the error is about a graph that TensorRT cannot take, and is yet to be traced to the user's file."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}".rstrip()


class CheckFailedError(MgymError):
    """A check ran to its end, and the model did not pass it."""

    exit_code = 1


class InputError(MgymError, ValueError):
    """An argument or an input file is not usable."""

    exit_code = 2


class UnavailableError(MgymError):
    """This machine lacks something that the work needs, such as a GPU, memory or disk space."""

    exit_code = 3


class MissingDependencyError(UnavailableError, ImportError):
    """An optional package is not installed."""


class ToolError(MgymError):
    """TensorRT, ONNX Runtime or the exporter failed on a valid input."""


@dataclass(frozen=True, kw_only=True)
class Refusal:
    """Why a graph does not build, in parts, so that it can be told again with other nodes and better advice."""

    lead: str
    """The message's first words, which the nodes follow."""
    cause: str
    hint: str
    nodes: Mapping[str, str] = field(default_factory=dict)
    """The operators of the nodes at fault, by name, as far as they are known."""
    inputs: tuple[str, ...] = ()
    """The inputs that would have to be constants."""
    may_be_precision: bool = False
    """Whether the types or the speed rewrites that mgym chose could be the cause."""
    is_crash: bool = False

    def message(self, culprit: str) -> str:
        """Return the message, with these words for what is at fault."""
        return f"{self.lead} {culprit}. {self.cause}".strip()

    def as_error(self, kind: type[MgymError]) -> MgymError:
        """Return an error of this kind that carries the refusal."""
        culprit = nodes_text([f"the node '{name}' ({op})" for name, op in self.nodes.items()])
        error = kind(self.message(culprit), self.hint)
        error.refusal = self
        return error


def nodes_text(nodes: Sequence[str]) -> str:
    """Join the descriptions of the first few nodes for a message. With none, the whole graph is meant."""
    hidden = len(nodes) - _NODES_SHOWN
    return (", ".join(nodes[:_NODES_SHOWN]) or "the graph") + (f" and {hidden} more" if hidden > 0 else "")


def install_command(extra: str) -> str:
    """Return the command that installs mgym from where this copy came, with this extra if one is named.

    mgym is not on PyPI, so its name alone would find nothing there, or a stranger's package.
    """
    extras = f"[{extra}]" if extra else ""
    if (_ROOT / "pyproject.toml").exists() and (_ROOT / "docs" / "installing.md").exists():
        return shlex.join(["pip", "install", "-e", f"{_ROOT}{extras}"])
    if url := _origin():
        return shlex.join(["pip", "install", f"{_DISTRIBUTION}{extras} @ {url}"])
    # This interpreter's pip finds the name installed, and fetches only what the extra adds.
    return shlex.join([sys.executable, "-m", "pip", "install", f"{_DISTRIBUTION}{extras}"])


def _origin() -> str | None:
    """Return the URL of the folder, wheel or commit that the installer recorded, unless that file is gone."""
    for record in _ROOT.glob("modelgym_cli-*.dist-info/direct_url.json"):
        origin = json.loads(record.read_text("utf-8"))
        url: str = origin["url"]
        if url.startswith("file:") and not Path(unquote(urlsplit(url).path)).exists():
            return None
        if vcs := origin.get("vcs_info"):
            # uv records no host, and an older pip refuses a git URL without one.
            url = url.replace("file:///", "file://localhost/")
            url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
        return f"{url}#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else url
    return None


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or raise an error that says that `purpose` needs it and which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingDependencyError(
            f"{purpose} needs {module}, which could not be imported ({first_line(error)}).", extra_hint(extra)
        ) from error


def extra_hint(extra: str) -> str:
    """Return the hint for a missing package that this extra brings."""
    return f"Install the '{extra}' extra: {install_command(extra)}"


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or the name of its type if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def listing(names: Iterable[object]) -> str:
    """Join names with commas for a message, and cut the list short if it is long."""
    texts = [str(name) for name in names]
    if not texts:
        return "none"
    shown = ", ".join(texts[:_NAMES_SHOWN])
    hidden = len(texts) - _NAMES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown


def choices_hint(given: str, allowed: Iterable[str], what: str) -> str:
    """Return a hint for an unknown name: the nearest spelling, then the allowed names under the label `what`."""
    names = list(allowed)
    choices = f"{what}: {listing(names)}."
    nearest = difflib.get_close_matches(given, names, n=1)
    return f"Did you mean '{nearest[0]}'? {choices}" if nearest else choices
