"""The `mgym` command, and the one place where errors become messages and exit codes."""

import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from modelgym_cli.cli import bench, build, calibrate, doctor, eval, export, inspect, make, package, run, tune, verify
from modelgym_cli.cli.groups import with_groups
from modelgym_cli.cli.parsing import Command, hide_switch_types
from modelgym_cli.cli.supervisor import supervised
from modelgym_cli.cli.terminal import Terminal
from modelgym_cli.cli.usage_hints import usage_hint
from modelgym_cli.errors import InputError, MgymError
from modelgym_cli.jobs.failures import explain_failure
from modelgym_cli.version import __version__

_COMMANDS = (
    export.export,
    calibrate.calibrate,
    build.build,
    inspect.inspect,
    verify.verify,
    run.run,
    eval.eval,
    bench.bench,
    tune.tune,
    make.make,
    package.package,
    doctor.doctor,
)
# What Typer returns after Ctrl-C.
_INTERRUPTED = 130
# Typer keeps its copy of Click private, and exports only this subclass of its usage error.
_UsageError: Any = typer.BadParameter.__base__


class _ErrorBoundary(TyperGroup):
    """Runs a command, and turns any exception into a message, a hint and an exit code."""

    def main(self, args: Sequence[str] | None = None, *rest: Any, **options: Any) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        # In standalone mode, Typer would print usage errors and exit by itself.
        options["standalone_mode"] = False
        try:
            code = super().main(words or ["--help"], *rest, **options) or 0
            if code == _INTERRUPTED:
                _terminal_for(words).fail("Interrupted.", "No output was left half written.")
        except Exception as error:
            code = _report(error, _terminal_for(words))
        sys.exit(code)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        hide_switch_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


def _terminal_for(words: Sequence[str]) -> Terminal:
    """Set up a terminal from the raw arguments, since a usage error comes before they are parsed."""
    return Terminal(as_json="--json" in words, verbose="-v" in words or "--verbose" in words)


def _report(error: Exception, terminal: Terminal) -> int:
    """Print the error, and return its exit code."""
    if terminal.verbose:
        terminal.show_traceback(error)
    explained = _as_mgym_error(error)
    terminal.fail(explained.message, explained.hint)
    return explained.exit_code


def _as_mgym_error(error: Exception) -> MgymError:
    if isinstance(error, MgymError):
        return error
    if isinstance(error, _UsageError):
        return InputError(error.format_message(), usage_hint(error))
    return explain_failure(error, "Run again with -v for the traceback.")


app = typer.Typer(
    name="mgym",
    cls=_ErrorBoundary,
    help="From a Hugging Face or PyTorch model to a TensorRT engine that is checked against it.",
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        # --max_batch is read as --max-batch.
        "token_normalize_func": lambda token: token.replace("_", "-"),
    },
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"mgym {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Declare the options that come before a command's name."""


for _command in _COMMANDS:
    app.command(cls=Command)(with_groups(_command))


def main() -> None:
    """Run the command line, in a supervised worker where the system allows it, and exit."""
    # A download's own bar would fight with ours.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Under an ASCII locale, a name with an accent must not end a finished build in an error.
        sys.stdout.reconfigure(errors="backslashreplace")
    terminal = _terminal_for(sys.argv[1:])
    try:
        code = supervised(_run, terminal) if sys.platform == "linux" else _run()
    except MgymError as error:
        terminal.fail(error.message, error.hint)
        code = error.exit_code
    sys.exit(code)


def _run() -> int:
    try:
        app(prog_name="mgym")
    except SystemExit as ending:
        return int(ending.code or 0)
    return 0
