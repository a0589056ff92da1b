import re

import numpy as np
import pytest
import transformers

from modelgym_cli import CheckFailedError, OnnxExporter, ToolError
from modelgym_cli.export.advice import after_tracing_failed
from modelgym_cli.export.job import ExportJob
from tests.export.helpers import Forward
from tests.support.checkpoints import ARCHITECTURES

FIXED = {"dynamic_batch": False, "dynamic_seq": False}


def flags_in(hint):
    return re.findall(r"--[a-z-]+", hint)


@pytest.mark.parametrize(
    ("options", "flags"),
    [({}, ["--no-dynamic-batch", "--no-dynamic-seq"]), ({"dynamic_seq": False}, ["--no-dynamic-batch"]), (FIXED, [])],
)
def test_a_failed_trace_offers_only_flags_that_could_help(options, flags):
    with pytest.raises(ToolError) as raised:
        OnnxExporter(**options).export(Forward(lambda x: x if x.sum() > 0 else -x), "a.onnx", (2, 4))
    assert flags_in(raised.value.hint) == flags


@pytest.mark.parametrize(
    ("options", "flags"), [({"dynamic_batch": False}, ["--no-dynamic-seq", "--dynamic-axis"]), (FIXED, [])]
)
def test_a_mismatch_offers_only_flags_that_could_help(options, flags):
    with pytest.raises(CheckFailedError) as raised:
        OnnxExporter(**options).export(Forward(lambda x: x + np.random.rand()), "a.onnx", (2, 4))
    assert flags_in(raised.value.hint) == flags


@pytest.mark.parametrize(
    ("architecture", "component", "flags"), [("clip", None, ["--component"]), ("clip", "text", []), ("bert", None, [])]
)
def test_a_tower_is_offered_only_where_there_is_a_choice(architecture, component, flags):
    class_name, config = ARCHITECTURES[architecture]
    model_class = getattr(transformers, class_name)
    module = model_class(model_class.config_class(**config))
    job = ExportJob(module=module, call=None, examples={}, source=architecture, component=component)
    assert flags_in(after_tracing_failed(job, [])) == flags
