"""Hands a graph in memory to TensorRT. `build` and `verify --locate` both compile through here."""

from collections.abc import Sequence

import onnx_ir as ir

from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.io.saving import temporary_onnx_file
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.trt.builder.compiler import Compiler
from modelgym_cli.trt.builder.weak_typing import WeakTyping


def compile_model(
    compiler: Compiler,
    model: ir.Model,
    profiles: Sequence[Profile],
    weak_typing: WeakTyping | None = None,
    name: str | None = None,
) -> memoryview:
    """Compile a rewritten graph for these profiles, and return the plan, which holds its `name`."""
    # With these, a failure can name the ONNX nodes that TensorRT's log mentions.
    op_types_by_name = {node.name or "": node.op_type for node in model.graph.all_nodes()}
    with temporary_onnx_file(model) as path:
        return compiler.compile(path, read_signature(model).inputs, profiles, op_types_by_name, weak_typing, name)
