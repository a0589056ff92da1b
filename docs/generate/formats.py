"""Describes each stored JSON file from the types and docstrings of the records that write it."""

import ast
import dataclasses
import inspect
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from docs.generate.markdown import link, summary, table
from modelgym_cli import BenchResult, MakeResult, Manifest, SelfTestReport, ShapeProfile, Timing
from modelgym_cli.formats.engine_processor import ProcessorRecord
from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.formats.manifest import PackingRecord
from modelgym_cli.formats.triton.raw import PipelineSettings
from modelgym_cli.formats.verify_record import _Verdict
from modelgym_cli.settings.edits import ModelEdits
from modelgym_cli.trt.cuda import Gpu

_FILES = {
    "manifest": Manifest,
    "export": ExportMetadata,
    "verdict": _Verdict,
    "pipeline": PipelineSettings,
    "benchmark": BenchResult,
    "self-test": SelfTestReport,
    "make": MakeResult,
}
# Where a file differs from its record: the properties that are written too, by key, and the fields that are not.
_PROPERTIES = {
    Timing: {"throughput": "throughput", "noisy": "is_noisy"},
    SelfTestReport: {"passed": "passed", "engine_ran": "engine_ran"},
    MakeResult: {"passed": "passed"},
}
_UNWRITTEN = {(ShapeProfile, "input_name"), (_Verdict, "format_version")}
# What a file holds where the record's type does not say. A text names a table that is written by hand.
_WRITTEN_TYPES = {
    (Manifest, "gpu"): Gpu | None,
    (Manifest, "settings"): "Settings",
    (Manifest, "packing"): PackingRecord,
    (Manifest, "task"): str,
    (Manifest, "processor"): ProcessorRecord,
    (Manifest, "mean"): Sequence[float],
    (Manifest, "std"): Sequence[float],
    (SelfTestReport, "gpu"): Gpu | None,
    (ModelEdits, "freeze"): Mapping[str, str],
}
_SCALARS = {NoneType: "null", bool: "boolean", int: "integer", float: "number", str: "string"}


def parts():
    """Return a table for each file, and one part with the tables of the records inside them."""
    nested = []
    found = {}
    for name, record in _FILES.items():
        version = ["`format_version`", "integer", str(inspect.getmodule(record).FORMAT_VERSION)]
        found[name] = _table([version, *_rows(record, nested)])
    sections = {}
    # The list grows as the records inside these records are met.
    for record in nested:
        sections[record.__name__] = f"### {record.__name__}\n\n{summary(record)}\n\n{_table(_rows(record, nested))}"
    return found | {"records": "\n\n".join(sections[name] for name in sorted(sections))}


def _table(rows):
    return table(["Key", "Type", "Meaning"], rows)


def _rows(record, nested):
    docstrings = _field_docstrings(record)
    keys = []
    for field in dataclasses.fields(record):
        if (record, field.name) not in _UNWRITTEN:
            keys.append((field.name, _WRITTEN_TYPES.get((record, field.name), field.type), docstrings[field.name]))
    for key, name in _PROPERTIES.get(record, {}).items():
        getter = getattr(record, name).fget
        keys.append((key, getter.__annotations__["return"], summary(getter)))
    return [[f"`{key}`", _type_text(kind, nested), re.sub(r"\bNone\b", "`null`", text)] for key, kind, text in keys]


def _field_docstrings(record):
    """Read the string under each field from the source, since Python does not keep it."""
    (definition,) = ast.parse(inspect.getsource(record)).body
    return {
        field.target.id: " ".join(following.value.value.split())
        for field, following in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def _type_text(kind, nested):
    """Return a type in JSON's words, and add the records that it names to `nested`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(kind, str):
        return link(kind)
    if origin is UnionType:
        return " or ".join(_type_text(each, nested) for each in arguments)
    if origin in (tuple, Sequence):
        item = _type_text(arguments[0], nested)
        return f"list of ({item})" if " or " in item else f"list of {item}"
    if origin in (dict, Mapping):
        return "object" if arguments[1] is Any else f"map of {_type_text(arguments[1], nested)}"
    if dataclasses.is_dataclass(kind):
        if kind not in nested:
            nested.append(kind)
        return link(kind.__name__)
    return "string" if issubclass(kind, str) else _SCALARS[kind]
