import json
from pathlib import Path

import pytest

from modelgym_cli import InputError
from modelgym_cli.data.processor import Processor


def test_a_hub_processor_at_a_revision_from_a_partial_cache(offline_cache, caplog):
    for revision, size in (("main", 1), ("v2", 2)):
        (offline_cache("me/model", revision) / "preprocessor_config.json").write_text(json.dumps({"size": size}))
    assert Processor.locate("me/model", None, None).feature_settings() == {"size": 1}
    processor = Processor.locate("me/model@v2", None, None)
    assert processor.feature_settings() == {"size": 2}
    assert processor.labels() is None
    assert "config.json is not cached" in caplog.text
    with pytest.raises(InputError, match="me/model@v3"):
        Processor.locate("me/model@v3", None, None).feature_settings()


@pytest.mark.parametrize(
    ("config", "labels"),
    [({"id2label": {"2": "c", "0": "a"}}, ("a", "LABEL_1", "c")), ({"label_names": ["a"]}, ("a",)), ({}, None)],
)
def test_labels(config, labels):
    Path("config.json").write_text(json.dumps(config))
    assert Processor(["."]).labels() == labels
