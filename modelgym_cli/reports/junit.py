"""Writes a JUnit report, the XML file of test results that CI systems show."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from modelgym_cli.files.outputs import atomic_write

# The characters that XML 1.0 cannot hold, even when escaped.
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


@dataclass(frozen=True, kw_only=True)
class JunitCase:
    """One test case."""

    group: str
    name: str
    outcome: Literal["failure", "error", "skipped"] | None = None
    """None if it passed."""
    message: str = ""
    """Why it did not pass."""
    properties: Mapping[str, object] = field(default_factory=dict)
    output: str = ""


def write_suite(path: Path, name: str, cases: Iterable[JunitCase]) -> None:
    """Write one suite of test cases."""
    suite = ElementTree.Element("testsuite", name=name)
    for case in cases:
        element = _add(suite, "testcase", classname=case.group, name=case.name)
        if case.properties:
            properties = _add(element, "properties")
            for key, value in case.properties.items():
                _add(properties, "property", name=key, value=value)
        if case.outcome:
            _add(element, case.outcome, message=case.message)
        if case.output:
            _add(element, "system-out").text = _NOT_XML.sub("?", case.output)
    suite.set("tests", str(len(suite)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"*/{tag}"))))
    ElementTree.indent(suite)
    with atomic_write(path) as file:
        file.write(ElementTree.tostring(suite, "utf-8", xml_declaration=True) + b"\n")


def _add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
    return ElementTree.SubElement(
        parent, tag, {key: _NOT_XML.sub("?", str(value)) for key, value in attributes.items()}
    )
