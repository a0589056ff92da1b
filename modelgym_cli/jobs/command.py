"""The step that runs an `mgym` command, and a worker that knows no other."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from functools import partial

from modelgym_cli.errors import ToolError
from modelgym_cli.jobs.job import Outcome
from modelgym_cli.jobs.process import die_with_parent
from modelgym_cli.jobs.worker import serve

# How the document that `--json` prints begins.
_DOCUMENT_START = '{\n  "schema_version"'


def command(words: Sequence[str], quiet: bool = True) -> Outcome:
    """Run an `mgym` command, and pass on its JSON document and its exit code."""
    finished = subprocess.run(
        [sys.executable, "-m", "modelgym_cli", *words, "--json", *(["--quiet"] if quiet else [])],
        stdout=subprocess.PIPE,
        text=True,
        errors="replace",
        preexec_fn=partial(die_with_parent, os.getpid()),
    )
    # The model's own code, or a library, may have printed before or after the document.
    start = finished.stdout.rfind(_DOCUMENT_START)
    if start < 0:
        raise ToolError(f"mgym {' '.join(words)} ended with code {finished.returncode}, and printed no result.")
    document, _ = json.JSONDecoder().raw_decode(finished.stdout, start)
    return Outcome(result=document, exit_code=finished.returncode)


if __name__ == "__main__":
    serve({"command": command})
