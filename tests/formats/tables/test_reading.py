import json
import math
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnxruntime.quantization import write_calibration_table
from onnxruntime.quantization.calibrate import CalibrationMethod, TensorsData

from modelgym_cli import InputError, read_table
from modelgym_cli.formats.tables.table import Table
from tests.support import graphs

# Each says that "a:0" reaches 127 and "b (1)" reaches 63.5.
FORMATS = {
    "cache": "TRT-8601-EntropyCalibration2\na:0: 3f800000\nb (1): 3f000000\n",
    "cache, any version": "TRT-XXXX-MinMaxCalibration\na:0: 3F800000\nb (1): 3f000000",
    "cache, bare 1": "1\na:0: 3f800000\nb (1): 3f000000\n",
    "cache, hex header": "3e99\na:0: 3f800000\nb (1): 3f000000\n",
    "cache, no header": "a:0: 3f800000\nb (1): 3f000000\n",
    "dynamic range": "a:0:127\nb (1):63.5\n",
    "onnxruntime text": "a:0 127.0\nb (1) 6.35e1\n",
    "onnxruntime json": json.dumps({"a:0": [-127, 3], "b (1)": [0, 63.5]}, indent=1),
    "nvdla": json.dumps({"a:0": {"scale": 1, "min": 0, "max": 0}, "b (1)": {"scale": 0.5, "min": 0, "max": 0}}),
    "ppq": json.dumps({"act_quant_info": {"a:0": 127, "b (1)": 63.5}}),
    "mqbench": json.dumps({"tensorrt": {"blob_range": {"a:0": 127, "b (1)": 63.5}}}),
    "snpe": json.dumps(
        {"activation_encodings": {"a:0": [{"min": -127, "max": 1}], "b (1)": [{"min": 0, "max": 63.5}]}}
    ),
}
SAVED_AS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "  \n\n")).encode(),
}
PROPERTY = settings(derandomize=True, database=None, suppress_health_check=[HealthCheck.function_scoped_fixture])


def read(content):
    Path("calibration.cache").write_bytes(content)
    return read_table("calibration.cache")


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_however_it_was_saved(format, saved):
    assert read(SAVED_AS[saved](FORMATS[format])).scales == pytest.approx({"a:0": 1, "b (1)": 0.5})


def test_what_onnx_runtime_itself_writes(caplog):
    ends = {"x": (1, 10), "n": (-10, -1)}
    write_calibration_table(
        TensorsData(CalibrationMethod.MinMax, {k: tuple(graphs.f32([v]).T) for k, v in ends.items()})
    )
    assert read_table("calibration.json").scales == pytest.approx({"x": 10 / 127, "n": 10 / 127})
    assert not caplog.text
    for name in ("calibration.cache", "calibration.flatbuffers"):
        caplog.clear()
        scales = read_table(name).scales
        assert scales["x"] == pytest.approx(10 / 127)
        assert scales["n"] in (0, pytest.approx(10 / 127))
        assert "calibration.json" in caplog.text


def test_a_flatbuffer_cut_anywhere_never_gives_other_scales():
    write_calibration_table(TensorsData(CalibrationMethod.MinMax, {"hidden": tuple(graphs.f32([[-1, 12.5]]).T)}))
    content = Path("calibration.flatbuffers").read_bytes()
    whole = read(content).scales
    for size in range(16, len(content)):
        try:
            assert read(content[:size]).scales == whole, size
        except InputError as error:
            assert "damaged flatbuffer" in error.message, size


def test_zero_and_infinite_scales_are_read_and_stay_strict_json(mgym):
    assert read(b"1\nz: 0\ni: 7f800000\n").scales == {"z": 0, "i": math.inf}
    shown = mgym("inspect", "calibration.cache", "--json").json
    assert shown["kind"] == "table"
    assert shown["scales"] == {"z": 0, "i": None}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b" \n\n", "blank lines"),
        (b"TRT-8601-EntropyCalibration2\n", "line 1: it has a header and no entries"),
        (b"1\nx: 3c010204\n\nh: 3g010204\n", "line 4: '3g010204'"),
        (b"1\nx: 3c010204\nh: 3c01", "line 3: 3c01 is too short"),
        (b"1\nx: 3c010204\nh", "line 3"),
        (b"1\nx: 3c010204\nh: 3c01020", "line 3: its last value"),
        (b"x: 3c010204\nh: 3g010204\n", "line 2"),
        (b"1\nx: 7fc00000\n", "line 2: 7fc00000 is nan"),
        (b"1\nx: bf800000\n", "line 2"),
        (b"1\nx: 3c010204\nx: 3d010204\n", "line 3: 'x' appears twice"),
        (b"x:1.5\nh:-2\n", "line 2"),
        (b'{"x": [0, 1],\n "h": [0, "a"]}', "line 2: 'h'"),
        (b'{"x": [0, 1],\n "h": [0', "line 2: it is not valid JSON"),
        (b'{"x": 1.5}', "layout"),
        (b"{}", "no entries"),
        (b"\x0c\0\0\0\0\0" + b"\xff" * 40, "flatbuffer"),
        (b"\x01\x02\x03" * 9, "binary file"),
    ],
)
def test_a_bad_table_fails_before_the_build(mgym, content, message):
    if content is not None:
        Path("c.cache").write_bytes(content)
    log = mgym("build", graphs.mlp("m.onnx"), "--int8", "--calib-table", "c.cache", code=2).stderr
    assert message in log
    assert "c.cache" in log
    assert "Building" not in log


def test_inspect_counts_coverage_over_the_model(mgym):
    read(b"1\nx: 3c010204\nelsewhere: 3c010204\n")
    shown = mgym("inspect", "calibration.cache", "--model", graphs.mlp("m.onnx"), "--json").json
    assert shown["coverage"] == {"needed": 2, "covered": 1, "missing": ["active"], "unusable": []}
    assert "1 of 2 tensors" in mgym("inspect", "calibration.cache", "--model", "m.onnx").stdout


@PROPERTY
@given(
    st.dictionaries(
        st.from_regex(r"[a-zé(]([a-z:/ *]*[a-z0-9])?", fullmatch=True), st.floats(2**-100, 2**100, width=32), min_size=1
    )
)
def test_a_written_cache_reads_back_exactly(scales):
    assert read(Table("", scales).to_cache()).scales == scales


@PROPERTY
@given(st.sampled_from(list(FORMATS.values())), st.integers(0, 120), st.binary(max_size=4), st.integers(0, 9))
def test_a_damaged_table_is_read_or_refused_and_never_crashes(text, at, junk, lost):
    try:
        assert all(scale >= 0 for scale in read(text.encode()[:at] + junk + text.encode()[at + lost :]).scales.values())
    except InputError as error:
        assert "calibration.cache" in error.message
