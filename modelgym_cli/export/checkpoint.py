"""Reads a model on the Hub or in a folder, and explains each way in which that can fail."""

import json
import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors

from modelgym_cli.data.hub_files import UncachedFileError, hub_file
from modelgym_cli.errors import InputError, MgymError, MissingDependencyError, UnavailableError, extra_hint, first_line

_log = logging.getLogger(__name__)

# The HTTP statuses with which the Hub answers for a private model or a missing one.
_NOT_FOUND = (401, 403, 404)
_HUB_PAGE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([\w.-]+(?:/[\w.-]+)?)")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The files of a Hugging Face model."""

    name: str
    """A Hub id or a folder."""
    revision: str | None
    trust_remote_code: bool
    _unreachable: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        path = Path(self.name)
        if path.is_file():
            raise InputError(f"{path} is a file.", _hint_for_file(path))
        if page := _HUB_PAGE.match(self.name):
            raise InputError(f"{self.name} is a web address.", f"Give the model's Hub id: {page[1]}")
        if path.is_dir() and not (path / "config.json").is_file():
            raise InputError(f"The folder {path} has no config.json.", "Give a folder made by save_pretrained.")
        cannot_be_hub_id = self.name.startswith((".", "/", "~")) or self.name.count("/") > 1
        if cannot_be_hub_id and not path.is_dir():
            raise InputError(f"The folder {path} does not exist.", "Give a model folder, or a Hub id.")

    def load(self, auto_class: Any, **options: Any) -> Any:
        """Load the config, model or processor with one of transformers' Auto classes."""
        with self._explaining_errors():
            return auto_class.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=self.trust_remote_code, **options
            )

    def file(self, name: str) -> Path | None:
        """Return a file's local path, downloading it if need be, or None if the model has no such file."""
        if Path(self.name).is_dir():
            path = Path(self.name, name)
            return path if path.is_file() else None
        with self._explaining_errors():
            try:
                return hub_file(self.name, name, self.revision)
            except UncachedFileError:
                self._unreachable.add(name)
                return None

    def warn_if_unreachable(self, name: str, consequence: str) -> None:
        """Warn if `file` took this file for absent only because it is not cached and the Hub cannot be reached."""
        if name in self._unreachable:
            _log.warning(
                "The Hub cannot be reached, and the cache does not say whether %s has a %s. %s",
                self.name,
                name,
                consequence,
            )

    def json(self, name: str) -> Any:
        """Return a JSON file's contents, or None if the model has no such file."""
        file = self.file(name)
        with self._explaining_errors():
            return json.loads(file.read_bytes()) if file else None

    def commit(self) -> str | None:
        """Return the commit that was downloaded, or for a plain folder the revision as it was given."""
        config = self.file("config.json")
        # The Hub's cache names each snapshot's folder after its commit.
        if config and config.parent.parent.name == "snapshots":
            return config.parent.name
        return self.revision

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # transformers wraps each cause in OSError, ValueError or its own types.
            raise self._download_error(error) or self._load_error(error) from error

    def _download_error(self, error: BaseException) -> MgymError | None:
        """Explain an error that the Hub or the network caused. Return None for any other."""
        causes = _causes(error)

        def caused_by(*kinds: type) -> bool:
            return any(isinstance(cause, kinds) for cause in causes)

        if caused_by(hub_errors.GatedRepoError):
            return InputError(f"{self.name} is gated.", "Accept its terms on its Hub page, then run: hf auth login")
        if caused_by(hub_errors.RevisionNotFoundError):
            return InputError(f"{self.name} has no revision '{self.revision}'.", "Give a branch, tag or commit.")
        is_refused = any(_http_status(cause) in _NOT_FOUND for cause in causes)
        if is_refused or caused_by(hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
            at_revision = f" at revision '{self.revision}'" if self.revision else ""
            owner = "" if "/" in self.name else ", and put the owner first, as in OWNER/NAME"
            return InputError(
                f"'{self.name}'{at_revision} is neither a local folder nor a model that the Hub will give out.",
                f"Check the spelling{owner}. For a private model, run: hf auth login",
            )
        if caused_by(hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled):
            return UnavailableError(
                f"'{self.name}' is not a local folder or in the cache, and the Hub cannot be reached.",
                "Check the network and HF_HUB_OFFLINE, or copy the model's folder here and give its path.",
            )
        return None

    def _load_error(self, error: BaseException) -> MgymError:
        if "trust_remote_code" in str(error) and not self.trust_remote_code:
            return InputError(f"{self.name} comes with code of its own.", "Read it, then add --trust-remote-code.")
        if isinstance(error, ImportError):
            return _missing_library_error(self.name, error)
        return InputError(f"Cannot load {self.name}: {first_line(error)}", "Check its files, and --task.")


def _missing_library_error(model: str, error: ImportError) -> MgymError:
    # transformers' own advice follows the first sentence, and is cut off with the line.
    cause = first_line(error).partition(". ")[0].removesuffix(".")
    is_extra = re.search(r"\b(timm|torchvision)\b", cause, re.IGNORECASE)
    hint = extra_hint("timm") if is_extra else "Install it with pip."
    return MissingDependencyError(f"{model} needs a library that is missing: {cause}.", hint)


def _hint_for_file(path: Path) -> str:
    if path.suffix.lower() == ".onnx":
        return f"An ONNX file needs no export: mgym build {shlex.quote(str(path))}"
    if (path.parent / "config.json").is_file():
        return f"Give its folder: {shlex.quote(str(path.parent))}"
    return (
        "Give a Hub id, or a folder that holds config.json. For a PyTorch checkpoint, write a function that loads it "
        "and returns (module, example), and give that as file.py:function."
    )


def _causes(error: BaseException) -> list[BaseException]:
    """Return the error, followed by each one that led to it."""
    chain: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in chain:
        chain.append(cause)
        cause = cause.__cause__ or cause.__context__
    return chain


def _http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None)
