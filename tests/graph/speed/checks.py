"""Runs the speed passes on a file, checks that its function is kept, and says what they did."""

from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.repair.normalize import normalize, remove_unused
from modelgym_cli.graph.source import Source
from modelgym_cli.graph.speed.context import RewriteContext
from tests.support.arrays import assert_close
from tests.support.attention_graphs import PLAIN, tokens, transformer
from tests.support.graphs import rewritten, run_exact


@dataclass(frozen=True, kw_only=True)
class Optimized:
    model: ir.Model
    applied: dict[str, int]
    """By pass, for those that applied at least once."""
    declined: dict[str, dict[str, int]]
    """By pass, and then by reason."""

    @property
    def operators(self):
        return Counter(node.op_type for node in self.model.graph)

    def nodes(self, op_type):
        return [node for node in self.model.graph if node.op_type == op_type]


def normalized(path):
    model = Source.open(path).model
    normalize(model)
    return model


def assert_same_function(model, path, feeds):
    after = CpuModel.exact(model)
    for feed in feeds:
        expected, actual = run_exact(path, **feed), after.run(feed)
        assert list(actual) == list(expected)
        for name in expected:
            assert_close(actual[name], expected[name], rtol=1e-4, atol=1e-4, err_msg=name)


def optimized(path, *feeds, **settings):
    """Run the whole pipeline, and compare the outputs on each feed with the file's."""
    model, report = rewritten(path, "none", **settings)
    assert_same_function(model, path, feeds)
    return Optimized(
        model=model,
        applied={each.name: each.applied for each in report.rewrites if each.applied},
        declined={each.name: dict(each.declined) for each in report.rewrites if each.declined},
    )


def optimized_transformer(keep_fp32=(), **options):
    """Do so for the plain transformer, with these changes of style."""
    return optimized(transformer("m.onnx", 1, **PLAIN | options), tokens(3, 5), keep_fp32=keep_fp32)


def after_pass(run, path, *feeds, protected=()):
    """Run one pass, which needs no attention in the graph, compare likewise, and return its context."""
    context = RewriteContext(normalized(path), protected)
    run(context)
    remove_unused(context.model)
    assert_same_function(context.model, path, feeds)
    return context


def operators(context):
    return [node.op_type for node in context.graph]
