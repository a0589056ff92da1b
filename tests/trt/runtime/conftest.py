import pytest

from modelgym_cli import Engine, TensorRTBuilder
from tests.support import graphs


@pytest.fixture
def mlp_engine():
    with Engine(TensorRTBuilder().build(graphs.mlp("m.onnx"))) as engine:
        yield engine
