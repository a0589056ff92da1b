"""Applies repair rules to a file, and compares the result with it."""

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.editing import op_of
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.repair.registry import RULES, repair
from modelgym_cli.graph.source import Source
from tests.support.arrays import assert_close
from tests.support.graphs import run_exact


def repaired(path):
    """Return the model after every rule, and the reports by the rule's name."""
    model = Source.open(path).model
    normalize(model)
    return model, {report.name: report for report in repair(model, [rule.name for rule in RULES])}


def assert_repaired(path, rule, gone, atol=1e-5, **feed):
    """Check that the rule applies, that the operator `gone` goes, and that the results are the file's own."""
    model, reports = repaired(path)
    assert reports[rule].nodes
    assert gone not in {op_of(node) for node in model.graph.all_nodes()}
    actual = CpuModel.exact(model).run(feed)
    for name, expected in run_exact(path, **feed).items():
        assert_close(actual[name], expected, atol=atol, rtol=1e-5, err_msg=name)
    return model


def assert_declined(path, rule, reason):
    """Check that the rule changes nothing, and gives a reason that holds these words."""
    report = repaired(path)[1][rule]
    assert not report.nodes
    assert any(reason in each for each in report.declined.values()), report.declined
