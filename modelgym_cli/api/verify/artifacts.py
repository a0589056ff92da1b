"""Writes the files that a check can leave behind: a failure to replay, and a JUnit report."""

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
# The characters that XML 1.0 cannot hold, even when escaped.
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def save_failure(folder: Path, evidence: Evidence, arguments: Sequence[str]) -> None:
    """Write a failing run's inputs and outputs, and a script that runs `mgym verify` with `arguments` on them."""
    inputs, expected, actual, script = (folder / name for name in FAILURE_FILES)
    save_arrays(inputs, evidence.case.feed)
    save_arrays(expected, evidence.expected)
    save_arrays(actual, evidence.actual)
    command = f'mgym verify {shlex.join(arguments)} --data "$(dirname "$0")/{inputs.name}" "$@"'
    with atomic_write(script) as file:
        file.write(f"#!/bin/sh\nexec {command}\n".encode())
    script.chmod(0o755)


def write_junit(path: Path, outcome: VerifyResult | Exception) -> None:
    """Write a test case for each output of each stage. A check that could not run is an error, never a gap."""
    suite = ElementTree.Element("testsuite", name="mgym verify")
    if isinstance(outcome, Exception):
        _add_outcome(_add_case(suite, "verify", "run"), "error", str(outcome))
    else:
        for stage in outcome.stages:
            for output in stage.outputs:
                case = _add_case(suite, stage.name, output.name)
                if not output.passed:
                    _add_outcome(case, "failure", f"{output.worst_case}: {output.problem}")
        if not outcome.engine_ran:
            _add_outcome(_add_case(suite, "engine", "run"), "skipped", "No engine was run.")
    suite.set("tests", str(len(suite)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"*/{tag}"))))
    ElementTree.indent(suite)
    with atomic_write(path) as file:
        file.write(ElementTree.tostring(suite, "utf-8", xml_declaration=True) + b"\n")


def _add_case(suite: ElementTree.Element, group: str, name: str) -> ElementTree.Element:
    return ElementTree.SubElement(suite, "testcase", classname=str(group), name=_NOT_XML.sub("?", name))


def _add_outcome(case: ElementTree.Element, tag: str, message: str) -> None:
    ElementTree.SubElement(case, tag, message=_NOT_XML.sub("?", message))
