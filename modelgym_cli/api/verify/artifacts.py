"""The files that a check can leave behind: a failure to replay, and a JUnit report."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from modelgym_cli.api.verify.results import VerifyResult
from modelgym_cli.api.verify.stages import Evidence
from modelgym_cli.data.numpy_files import save_arrays
from modelgym_cli.files.outputs import atomic_write

FAILURE_FILES = ("inputs.npz", "expected.npz", "actual.npz", "repeat.sh")
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def save_failure(folder: Path, evidence: Evidence, arguments: Sequence[str]) -> None:
    inputs, expected, actual, script = (folder / name for name in FAILURE_FILES)
    for path, arrays in ((inputs, evidence.case.feed), (expected, evidence.expected), (actual, evidence.actual)):
        save_arrays(path, arrays)
    command = f'mgym verify {shlex.join(arguments)} --data "$(dirname "$0")/{inputs.name}" "$@"'
    with atomic_write(script) as file:
        file.write(f"#!/bin/sh\nexec {command}\n".encode())
    script.chmod(0o755)


def write_junit(path: Path, outcome: VerifyResult | Exception) -> None:
    """A test case for each output of each stage. A check that could not run is an error, never a gap."""
    suite = ElementTree.Element("testsuite", name="mgym verify")

    def case(group: str, name: str, kind: str | None, message: str) -> None:
        element = ElementTree.SubElement(suite, "testcase", classname=group, name=_NOT_XML.sub("?", name))
        if kind:
            ElementTree.SubElement(element, kind, message=_NOT_XML.sub("?", message))

    if isinstance(outcome, Exception):
        case("verify", "run", "error", str(outcome))
    else:
        for stage in outcome.stages:
            for output in stage.outputs:
                kind = None if output.passed else "failure"
                case(stage.name, output.name, kind, f"{output.worst_case}: {output.problem}")
        if not outcome.engine_ran:
            case("engine", "run", "skipped", "No engine was run.")
    suite.set("tests", str(len(suite)))
    for count, kind in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(count, str(len(suite.findall(f"*/{kind}"))))
    ElementTree.indent(suite)
    with atomic_write(path) as file:
        file.write(ElementTree.tostring(suite, "utf-8", xml_declaration=True) + b"\n")
