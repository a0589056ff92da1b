"""Reads a project file, and refuses a wrong key or value with its place."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from modelgym_cli.api.identity import is_factory
from modelgym_cli.compat.python import tomllib
from modelgym_cli.errors import InputError, choices_hint, listing
from modelgym_cli.export.request import HUGGING_FACE_OPTIONS
from modelgym_cli.files.inputs import read_head
from modelgym_cli.files.text import open_text
from modelgym_cli.project.keys import Command, Key, Settings, in_folder
from modelgym_cli.project.target import Allowance, Target
from modelgym_cli.settings.budget import Budget
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.settings.precision import Precision

CHECKS = ("verify", "eval", "bench")
# Texts that name either a local model or function, or something else, such as a Hub id.
REFERENCES = ("source", "processor", "against", "torch_model", "metric")
# The one path that a step writes to. It need not exist, and does not decide the result.
TIMING_CACHE = "timing_cache"

_OWN_KEYS = {
    "source": Key(flag="mgym export", kind=str),
    "precision": Key(flag="--precision", kind=str, is_repeatable=True),
    "gpus": Key(flag="gpus", kind=str, is_repeatable=True),
}
_ALLOWANCE_KEYS = {field.name: Key(flag="an allowance", kind=float) for field in fields(Allowance)}
# As with `build --verify`, these keys of a model are for its check.
_FOR_VERIFY = {"verify_data": "data"} | {field.name: field.name for field in fields(Budget)}
# A check reads samples and loads the engine as the build does, unless its own table says otherwise.
_INHERITED = (*(field.name for field in fields(DataOptions)), "sdk", "plugin")
_FOR_QUANTIZED = ("calib_table", "calib_method", "weights_only")
_FOLDER_NAME = re.compile(r"\w[\w. -]{0,99}")


def read_project(file: Path, commands: Mapping[str, Command], budget: Budget) -> list[Target]:
    """Return every target of the file, in its order. The limits in `budget` replace the file's."""
    read_head(file, "project file")
    try:
        with open_text(file) as text:
            document = tomllib.loads(text.read())
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{file} is not valid TOML: {error}.", "Fix it there. Texts and paths need quotes.") from None
    return _Reader(file=file, commands=commands, budget=budget).targets(document)


@dataclass(frozen=True, kw_only=True)
class _Reader:
    file: Path
    commands: Mapping[str, Command]
    budget: Budget

    def targets(self, document: Mapping[str, Any]) -> list[Target]:
        for name, table in document.items():
            with self._at(name):
                _check_known(name, ("defaults", "models"))
                _check_table(table)
        if not document.get("models"):
            raise InputError(f"{self.file} has no models.", 'Add a table [models.NAME] with source = "...".')
        defaults = self._entry("defaults", document.get("defaults", {}))
        return [each for name, table in document["models"].items() for each in self._model(name, table, defaults)]

    @contextmanager
    def _at(self, place: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.file}, {place}: {error.message}", error.hint) from None
        except OSError as error:
            raise InputError(f"{self.file}, {place}: {error.strerror}.", "Check the path.") from None

    def _entry(self, place: str, table: Any) -> dict[str, Any]:
        """Read the defaults or a model. A step's table becomes a dict, or None where it is turned off."""
        keys = {**self.commands["export"].keys, **self.commands["build"].keys, **_OWN_KEYS}
        tables = {name: self.commands[name].keys for name in ("calibrate", *CHECKS)} | {"allowance": _ALLOWANCE_KEYS}
        with self._at(place):
            _check_table(table)
        entry: dict[str, Any] = {}
        for name, value in table.items():
            if name not in tables:
                entry[name] = self._value(place, name, value, keys, tuple(tables))
            elif value is False:
                entry[name] = None
            else:
                inner = {} if value is True else value
                with self._at(f"{place}.{name}"):
                    _check_table(inner)
                entry[name] = {key: self._value(f"{place}.{name}", key, inner[key], tables[name]) for key in inner}
        return entry

    def _value(self, place: str, name: str, given: Any, keys: Mapping[str, Key], tables: tuple[str, ...] = ()) -> Any:
        folder = self.file.absolute().parent
        with self._at(f"{place}.{name}"):
            if name not in keys:
                self._check_misplaced(name, is_in_table=not tables)
                if isinstance(given, dict) and "source" in given:
                    quoted = f'[models."{place.removeprefix("models.")}.{name}"]'
                    raise InputError("A dot in a model's name starts another table.", f"Write {quoted}.")
            _check_known(name, (*keys, *tables))
            value = keys[name].read(given, folder)
            if name in REFERENCES:
                return _located(value, folder)
            if name == "precision":
                value = tuple(dict.fromkeys(map(Precision, value)))
            if name == "gpus":
                value = tuple(dict.fromkeys(map(_folder_name, value)))
            if name == "precision" and not value:
                raise InputError("The list is empty.", 'Give at least one, such as "fp16".')
            if keys is _ALLOWANCE_KEYS and not 0 <= value < math.inf:
                raise InputError(f"{value} is no allowance.", "Give 0 or more.")
            if keys[name].kind is Path and name != TIMING_CACHE:
                for path in value if keys[name].is_repeatable else [value]:
                    _check_exists(path)
            return value

    def _check_misplaced(self, name: str, *, is_in_table: bool) -> None:
        """Refuse a key that is right in another table, as one after a [heading] easily is, and say which."""
        if is_in_table and any(name in keys for keys in (_OWN_KEYS, self.commands["build"].keys)):
            raise InputError("The key belongs to the model, and not in this table.", "Move it above the table.")
        if owners := [table for table in ("calibrate", *CHECKS) if name in self.commands[table].keys]:
            raise InputError(f"The key is only for {listing(owners)}.", f"Write {owners[-1]} = {{ {name} = ... }}.")

    def _model(self, name: str, table: Any, defaults: Settings) -> Iterator[Target]:
        place = f"models.{name}"
        own = self._entry(place, table)
        entry = _merged(defaults, own)
        with self._at(place):
            _folder_name(name)
            if "source" not in entry:
                raise InputError("It has no source.", 'Add source = "...": a Hub id, a folder or an ONNX file.')
        precisions = entry.get("precision", (Precision.NONE if entry.get("strongly_typed") else Precision.FP16,))
        if not any(precision.is_quantized for precision in precisions):
            # Such a default is meant for the other models.
            entry = {key: value for key, value in entry.items() if key not in _FOR_QUANTIZED or key in own}
        shared = self._export(place, entry, own) | self._checks(entry)
        for precision in precisions:
            steps = shared | self._build(entry, precision, precisions)
            for command, settings in steps.items():
                self._check(place, command, settings, own, defaults)
            with self._at(place):
                _check_ranges_are_given(entry["source"], steps)
            for gpu in entry.get("gpus") or (None,):
                yield Target(
                    name=name,
                    precision=str(precision),
                    gpu=gpu,
                    source=entry["source"],
                    steps=steps,
                    allowance=Allowance(**entry.get("allowance") or {}),
                )

    def _for(self, command: str, entry: Settings) -> dict[str, Any]:
        return {key: value for key, value in entry.items() if key in self.commands[command].keys}

    def _export(self, place: str, entry: Settings, own: Settings) -> dict[str, Settings]:
        source, settings = entry["source"], self._for("export", entry)
        is_onnx = source.lower().endswith(".onnx")
        unused = settings if is_onnx else HUGGING_FACE_OPTIONS if _is_program(source) else ()
        for key in own:
            # The build takes `seq_len` too.
            if key in unused and key not in self.commands["build"].keys:
                kind = "an ONNX file" if is_onnx else "a program"
                with self._at(f"{place}.{key}"):
                    raise InputError(f"It has no use, since the source is {kind}.", "Drop the key.")
        return {} if is_onnx else {"export": {key: value for key, value in settings.items() if key not in unused}}

    def _checks(self, entry: Settings) -> dict[str, Settings]:
        tables = {name: entry[name] for name in CHECKS if entry.get(name) is not None}
        if limits := {name: value for name, value in vars(self.budget).items() if value}:
            tables["verify"] = tables.get("verify", {}) | limits
        if "bench" in tables:
            tables["bench"] = {"backends": ("trt",), **tables["bench"]}
            times_torch = any("torch" in names.lower() for names in tables["bench"]["backends"])
            if times_torch and (source := Path(entry["source"])).is_absolute() and source.is_dir():
                # The path that the export recorded leads nowhere on a cluster's node, or once the project has moved.
                tables["bench"].setdefault("torch_model", entry["source"])
        inherited = {key: entry[key] for key in _INHERITED if key in entry}
        return {name: inherited | table for name, table in tables.items()}

    def _build(self, entry: Settings, precision: Precision, among: tuple[Precision, ...]) -> dict[str, Settings]:
        unused = list(_FOR_VERIFY)
        if not precision.is_quantized and any(each.is_quantized for each in among):
            unused += _FOR_QUANTIZED
        build = {key: value for key, value in self._for("build", entry).items() if key not in unused}
        steps: dict[str, Settings] = {"build": {**build, "precision": str(precision)}}
        if precision.is_quantized and entry.get("calibrate") is not None:
            steps["calibrate"] = self._for("calibrate", entry) | entry["calibrate"]
        return steps

    def _check(self, place: str, command: str, settings: Settings, own: Settings, defaults: Settings) -> None:
        """Have the command judge its settings. The key at fault is the first without which the refusal changes."""
        table = command if command in ("calibrate", *CHECKS) else None
        with self._at(f"{place}.{command}"):
            if command in ("calibrate", "eval") and "data" not in settings:
                raise InputError("It has no samples.", f'Write {command} = {{ data = "..." }}.')
            if command == "calibrate" and (clash := [key for key in _FOR_QUANTIZED if {**defaults, **own}.get(key)]):
                raise InputError(f"It makes a table, so {clash[0]} cannot apply.", "Give one of them.")
        if (error := self._refusal(command, settings)) is None:
            return
        for key in settings:
            others = {name: value for name, value in settings.items() if name != key}
            if key != "precision" and str(self._refusal(command, others)) != str(error):
                place = _place_of(key, table, {place: own, "defaults": defaults}) or place
                break
        with self._at(place):
            raise error

    def _refusal(self, command: str, settings: Settings) -> InputError | None:
        try:
            self.commands[command].check(settings)
        except InputError as error:
            return error
        return None


def _with_verify_table(entry: Settings) -> dict[str, Any]:
    """Move the keys that `build --verify` takes into the table `verify`, unless the same entry turns that off."""
    moved = {key: entry[name] for name, key in _FOR_VERIFY.items() if name in entry}
    table = entry.get("verify", {})
    if not moved or table is None:
        return dict(entry)
    return {name: value for name, value in entry.items() if name not in _FOR_VERIFY} | {"verify": moved | table}


def _merged(defaults: Settings, own: Settings) -> dict[str, Any]:
    """Return a model's settings, in which its own keys replace the defaults, and its tables add to theirs."""
    defaults, own = _with_verify_table(defaults), _with_verify_table(own)
    entry = {**defaults, **own}
    for key, value in own.items():
        if isinstance(value, dict):
            entry[key] = {**(defaults.get(key) or {}), **value}
    # The model may have turned on a check for which the defaults give only limits.
    return _with_verify_table(entry)


def _is_program(source: str) -> bool:
    return is_factory(source) or source.lower().endswith(".pt2")


def _check_ranges_are_given(source: str, steps: Mapping[str, Settings]) -> None:
    """Refuse an 8-bit build of a checkpoint with no way to its scales. Any other source may bring its own."""
    build = steps["build"]
    if "export" not in steps or _is_program(source) or not Precision(build["precision"]).is_quantized:
        return
    if "calibrate" not in steps and not any(map(build.get, ("calib_data", "calib_table", "weights_only"))):
        raise InputError(
            f"{build['precision']} needs to know the activations' ranges.",
            'Add calib_data = "...", calib_table or calibrate. Or weights_only = true, which needs none.',
        )


def _place_of(key: str, table: str | None, entries: Mapping[str, Settings]) -> str | None:
    for place, entry in entries.items():
        if table and key in (entry.get(table) or ()):
            return f"{place}.{table}.{key}"
        if key in entry:
            return f"{place}.{key}"
    return None


def _check_known(name: str, known: tuple[str, ...]) -> None:
    if name not in known:
        raise InputError("There is no such key.", choices_hint(name.lower(), sorted(known), "Keys"))


def _check_table(value: Any) -> None:
    if not isinstance(value, dict):
        raise InputError(f"{value!r} is not a table.", "Write it as { key = value }, or under a [heading].")


def _check_exists(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path} does not exist.", "Paths are relative to the project file.")


def _folder_name(name: str) -> str:
    if not _FOLDER_NAME.fullmatch(name):
        hint = "Use up to 100 letters, digits, dots, dashes and underscores, and start with a letter or a digit."
        raise InputError(f"'{name}' cannot name a folder.", hint)
    return name


def _located(reference: str, folder: Path) -> str:
    """Return a reference to a local file with an absolute path, and any other as it is."""
    name, colon, function = reference.rpartition(":") if is_factory(reference) else (reference, "", "")
    path = in_folder(name, folder)
    # A Hub id has at most one slash, though its revision may have more.
    is_path = name.startswith((".", "/", "~")) or name.partition("@")[0].count("/") > 1
    if colon or is_path or name.lower().endswith((".onnx", ".pt2", ".py")):
        _check_exists(path)
    if name.endswith(".py") and not function.isidentifier():
        raise InputError(f"{name} needs a function's name after it.", f"Write {name}:NAME.")
    return f"{path}{colon}{function}" if path.exists() else reference
