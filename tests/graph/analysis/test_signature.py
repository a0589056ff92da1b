import pytest

from modelgym_cli import InputError, ShapeSettings
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.io.loading import load_model
from modelgym_cli.tensors.resolving import resolve_profiles
from modelgym_cli.tensors.signature import ValueRange
from tests.support import graphs


def test_valid_values_are_read_from_the_graph(tmp_path):
    signature = read_signature(load_model(graphs.encoder(tmp_path / "m.onnx")).model)
    assert signature.value_ranges == {"input_ids": ValueRange(0, 99), "attention_mask": ValueRange(0, 1, True)}


@pytest.mark.parametrize(
    "positions",
    [
        "end = Unsqueeze(length, zeros) at = Slice(positions, zeros, end, zeros) y = Gather(table, at)",
        "at = Range(zero, length, one) y = Gather(table, at)",
    ],
)
def test_a_position_table_limits_the_sequence_in_a_file_from_elsewhere(tmp_path, positions):
    path = graphs.write(
        tmp_path / "m.onnx",
        f"g (int64[b, s] ids) => (float[s, 4] y) {{ size = Shape(ids) length = Gather(size, one) {positions} }}",
        table=graphs.normal(40, 4),
        zero=graphs.i64(0),
        one=graphs.i64(1),
        zeros=graphs.i64([0]),
        positions=graphs.i64(range(40)),
    )
    signature = read_signature(load_model(path).model)
    assert resolve_profiles(signature, ShapeSettings())[0]["ids"].max == (32, 40)
    with pytest.raises(InputError, match="at most 40"):
        resolve_profiles(signature, ShapeSettings(seq_len=41))


def test_a_setting_takes_the_value_that_the_graph_tests_for():
    text = """g (float[n] x, int64 rate) => (float[n] y) {
        is_wide = Equal(rate, wide) minus = Neg(x) y = Where(is_wide, x, minus) }"""
    signature = read_signature(load_model(graphs.write("m.onnx", text, wide=graphs.i64(16000))).model)
    assert signature.value_ranges["rate"] == ValueRange(16000, 16000)
