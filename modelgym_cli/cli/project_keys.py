"""Reads the keys of a project file off the commands' flags.

The library call `make` is here too, since it needs them and nothing below this folder may import it.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from typer.models import OptionInfo

from modelgym_cli.cli import bench, build, calibrate, eval, export, verify
from modelgym_cli.cli.groups import call_with_flags, flag_parameters, group_of
from modelgym_cli.cli.options import output_options, precision_options, reading_options
from modelgym_cli.cli.project_values import EVAL_VALUE_CHECKS, VALUE_CHECKS, ValueChecks
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.project.keys import Command, Key, Settings
from modelgym_cli.project.results import MakeResult
from modelgym_cli.project.run import MakeRequest, make_project
from modelgym_cli.settings.budget import Budget

# `make` decides where files go, what is skipped and which GPU is used.
_DECIDED_BY_MAKE = frozenset(
    {"model", "onnx_path", "output", "out", "save_onnx", "save_failure", "junit", "report", "delete_onnx"}
    | {"skip_unchanged", "verify", "no_engine", "device", "fp16", "int8", *flag_parameters(output_options)}
)
# An engine has its own precision.
_NOT_FOR_CHECKS = flag_parameters(precision_options).keys() - flag_parameters(reading_options).keys()

_flags_of = functools.cache(flag_parameters)


def make(
    file: StrPath = "mgym.toml",
    names: Sequence[str] = (),
    *,
    output: StrPath | None = None,
    jobs: int | None = None,
    step_timeout: float = 3600,
    dry_run: bool = False,
    no_engine: bool = False,
    budget: Budget | None = None,
    baseline: StrPath | None = None,
    report: StrPath | None = None,
    junit: StrPath | None = None,
    ray: str | None = None,
) -> MakeResult:
    """Bring a project's engines up to date. A target that fails raises nothing: the result says so.

    Args:
        file: The project file.
        names: The models to make. By default all are made.
        output: The folder for the engines. None means `out`, beside the file.
        jobs: How many steps run at once. None means one for each GPU.
        step_timeout: The seconds after which a step counts as hung.
        dry_run: Only say which steps would run.
        no_engine: Check only the rewritten graphs, on the CPU, and time nothing.
        budget: Limits to which every target is verified, in place of the file's.
        baseline: An earlier run's JSON. A target that got worse by more than its allowance fails.
        report: Where to write an HTML report.
        junit: Where to write a JUnit report.
        ray: The HOST:PORT of a Ray cluster, whose nodes then run the steps.
    """
    request = MakeRequest(
        file=Path(file),
        names=[names] if isinstance(names, str) else names,
        output=Path(file).parent / "out" if output is None else Path(output),
        jobs=jobs,
        step_timeout=step_timeout,
        dry_run=dry_run,
        no_engine=no_engine,
        budget=budget or Budget(),
        baseline=Path(baseline) if baseline else None,
        report=Path(report) if report else None,
        junit=Path(junit) if junit else None,
        ray=ray,
    )
    return make_project(request, commands())


def commands() -> dict[str, Command]:
    """Return the keys of each command that a target can need."""
    return {
        "export": _command(export.export),
        "calibrate": _command(calibrate.calibrate),
        "build": _command(build.build),
        "verify": _command(verify.verify, without=_NOT_FOR_CHECKS),
        "eval": _command(eval.eval, without=_NOT_FOR_CHECKS, checks=EVAL_VALUE_CHECKS),
        "bench": _command(bench.bench),
    }


def _command(
    function: Callable[..., None], without: Collection[str] = (), checks: ValueChecks = VALUE_CHECKS
) -> Command:
    keys, parameter_names = {}, {}
    for name, parameter in _flags_of(function).items():
        kind, info = get_args(parameter.annotation)
        if isinstance(info, OptionInfo) and name not in _DECIDED_BY_MAKE and name not in without:
            key = _key(kind, info)
            key_name = key.flag.removeprefix("--").replace("-", "_")
            keys[key_name], parameter_names[key_name] = key, name
    groups = [group.collect for group in map(group_of, inspect.signature(function).parameters.values()) if group]

    def check(settings: Settings) -> None:
        given = {parameter_names[name]: value for name, value in settings.items()}
        for collect in groups:
            if flags := tuple(item for item in given.items() if item[0] in _flags_of(collect)):
                _collect(collect, flags)
        for name, value in given.items():
            if name in checks:
                checks[name](value)

    return Command(keys=keys, check=check)


def _key(kind: Any, info: OptionInfo) -> Key:
    if isinstance(kind, UnionType):
        kind = get_args(kind)[0]
    is_repeatable = get_origin(kind) is list
    # Inside Annotated, Typer holds an option's first name in `default`.
    flag, _, off_flag = str(info.default).partition("/")
    item = get_args(kind)[0] if is_repeatable else kind
    joins_pairs = str(info.metavar).endswith("=N,...")
    return Key(flag=flag, kind=item, is_repeatable=is_repeatable, joins_pairs=joins_pairs, off_flag=off_flag or None)


@functools.lru_cache
def _collect(group: Callable[..., Any], flags: tuple[tuple[str, Any], ...]) -> None:
    """Make a group's value, which checks its flags. Most targets share theirs."""
    defaults = {name: parameter.default for name, parameter in _flags_of(group).items()}
    call_with_flags(group, defaults | dict(flags))
