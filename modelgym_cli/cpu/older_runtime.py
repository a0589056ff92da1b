"""Restates a file for an ONNX Runtime that is older than it. Python 3.10's last one reads IR 11 and opset 23."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from modelgym_cli.errors import ToolError
from modelgym_cli.graph.editing import opset_of
from modelgym_cli.graph.io.loading import load_model
from modelgym_cli.graph.io.saving import temporary_onnx_file
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.repair.opset import OpsetError, convert_opset

# ONNX Runtime states its limits only in its refusals, one at a time.
_NEWEST_IR = re.compile(r"max supported IR version: (\d+)")
_NEWEST_OPSET = re.compile(r"domain ai\.onnx is till opset (\d+)")


@contextmanager
def restated(path: Path, refusal: str) -> Iterator[Path | None]:
    """Yield a copy of the file within the limit that the refusal names, or None if no copy would do better."""
    newest_ir, newest_opset = _NEWEST_IR.search(refusal), _NEWEST_OPSET.search(refusal)
    if not newest_ir and not newest_opset:
        yield None
        return
    model = load_model(path).model
    versions = (model.ir_version, opset_of(model))
    if newest_opset:
        normalize(model)
        try:
            convert_opset(model, int(newest_opset[1]))
        except OpsetError as error:
            raise ToolError(
                f"This ONNX Runtime reads no opset after {newest_opset[1]}. {error.message}",
                f"Export it at opset {newest_opset[1]}, or upgrade onnxruntime, on Python 3.11 or later.",
            ) from error
    if newest_ir:
        # A new IR version only adds types and fields. The runtime still refuses a type that it does not know.
        model.ir_version = int(newest_ir[1])
    if (model.ir_version, opset_of(model)) == versions:
        yield None
        return
    with temporary_onnx_file(model) as copy:
        yield copy
