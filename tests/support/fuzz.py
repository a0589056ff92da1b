"""Feeds damaged files to every parser. Each must read the file or refuse it with mgym's own error.

python -m tests.support.fuzz SECONDS_FOR_EACH [SEED]
"""

import io
import json
import logging
import os
import random
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import onnx
import soundfile

from modelgym_cli import DataOptions, MgymError, inspect_file, read_benchmark, read_table
from modelgym_cli.data.audio import read_audio
from modelgym_cli.data.text_records import read_records
from modelgym_cli.formats.manifest import read_manifest
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.shapes import parse_dims, parse_pin, parse_shapes
from modelgym_cli.trt.runtime.plan import split_plan
from tests.support import FIXTURES, graphs

JUNK = [
    b"",
    b"\0",
    b"\xff\xfe",
    b"-1",
    b"1e999",
    b"NaN",
    b"9" * 30,
    b"null",
    b"[]",
    b"{}",
    b'"',
    b":",
    b"\n",
    b"\x80" * 9,
]


def mutated(content, rng):
    """Return the content with a few runs of bytes inserted, replaced or cut off."""
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data) + 1)
        junk = rng.choice(JUNK)
        random_byte = rng.randbytes(1)
        excerpt = data[rng.randrange(len(data) + 1) :][:12]
        piece = rng.choice([junk, random_byte, excerpt])
        removed = rng.choice([0, len(piece), len(piece), 4, len(data)])
        data[at : at + removed] = piece
    return bytes(data)


def _saved(save):
    stream = io.BytesIO()
    save(stream)
    return stream.getvalue()


def _recording(format):
    stereo = np.linspace(-1, 1, 32).reshape(16, 2)
    return _saved(lambda stream: soundfile.write(stream, stereo, 22050, format=format))


def _audio(path):
    read_audio(path, 16000)


def _flatbuffer():
    from onnxruntime.quantization import write_calibration_table
    from onnxruntime.quantization.calibrate import CalibrationMethod, TensorData, TensorsData

    low, high = (np.array([end], np.float32) for end in (-1, 2))
    write_calibration_table(TensorsData(CalibrationMethod.MinMax, {"x": TensorData(lowest=low, highest=high)}))
    return Path("calibration.flatbuffers").read_bytes()


def _model(path):
    inspect_file(path, layers=True)
    normalize(Source.open(path).model)


def _flags(path):
    text = path.read_bytes().decode(errors="surrogateescape")
    if text.startswith("d"):
        parse_dims([text])
    elif text.startswith("p"):
        parse_pin(text)
    else:
        parse_shapes(text, "-")


def _manifest(_):
    if manifest := read_manifest(Path("v1.engine")):
        json.dumps([manifest.to_json(), manifest.precision_name])


def parsers():
    """Return a valid content and its reader for each file name. Run it in an empty folder."""
    graphs.write("small.onnx", "g (float[batch, 3] x) => (float[batch, 3] y) { y = Relu(x) }")
    reader = Source.open("small.onnx").reader(DataOptions())
    x = graphs.normal(5, 3)
    Path("v1.engine").write_bytes(b"vtrt")

    def samples(path):
        return list(reader.read(path.parent if path.suffix == ".pb" else path))

    def texts(path):
        return list(read_records(path, "text"))

    from polygraphy.json import to_json

    Path("set").mkdir(exist_ok=True)
    return {
        "m.onnx": ((FIXTURES / "export_v1.model").read_bytes(), _model),
        "t.cache": (b"TRT-100300-EntropyCalibration2\nx: 3c010204\nConv__5:0: 0\n", read_table),
        "t.txt": (b"x 2.5\ny -1.0\n", read_table),
        "t.json": (b'{"x": [-1, 2.5], "y": [0, 1e-3]}', read_table),
        "nvdla.json": (b'{"x": {"scale": 0.1, "min": 0, "max": 0, "offset": 0}}', read_table),
        "t.flatbuffers": (_flatbuffer(), read_table),
        "shapes": (b"a:0:1x3x224,'b':scalar", _flags),
        "dim": (b"depth=1:2:30", _flags),
        "pin": (b"p=8,sequence=128", _flags),
        "d.npz": (_saved(lambda stream: np.savez_compressed(stream, x=x)), samples),
        "d.npy": (_saved(lambda stream: np.save(stream, x)), samples),
        "d.json": (to_json([{"x": x}]).encode(), samples),
        "set/input_0.pb": (onnx.numpy_helper.from_array(x, "x").SerializeToString(), samples),
        "d.csv": ('Title\nid;text\n1;"a; ""b"""\n2;café\n'.encode(), texts),
        "d.jsonl": (b'{"text": "a", "n": 1}\n["b", "c"]\n', texts),
        "d.wav": (_recording("WAV"), _audio),
        "d.flac": (_recording("FLAC"), _audio),
        "v1.engine.json": ((FIXTURES / "manifest_v1.json").read_bytes(), _manifest),
        "b.json": ((FIXTURES / "benchmark_v1.json").read_bytes(), lambda path: read_benchmark(path).to_json()),
        "y.engine": (b'\x08\0\0\0{"a": 1}vtrt', lambda path: split_plan(path.read_bytes())),
    }


def crashes(name, content, read, rng, keep_going):
    """Return the distinct crashes found, by place and type, and how many files were tried."""
    path = Path(name)
    found = {}
    count = 0
    path.write_bytes(content)
    read(path)
    while keep_going(count):
        path.write_bytes(mutated(content, rng))
        count += 1
        try:
            read(path)
        except MgymError:
            pass
        except Exception as error:
            ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "modelgym_cli" in frame.filename]
            place = f"{Path(ours[-1].filename).name}:{ours[-1].lineno}" if ours else "the result"
            found[place, type(error).__name__] = str(error)[:100]
    return found, count


def main(seconds, seed):
    """Fuzz each parser for this long, and return how many distinct crashes were found."""
    logging.disable()
    warnings.simplefilter("ignore")
    total = 0
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, (content, read) in parsers().items():
            end = time.monotonic() + seconds
            found, count = crashes(name, content, read, random.Random(seed), lambda _, end=end: time.monotonic() < end)
            print(f"{name:16}{count:8,} files", flush=True)
            for place, message in found.items():
                print(f"    {place} {message}", flush=True)
            total += len(found)
    return total


if __name__ == "__main__":
    crash_count = main(float(sys.argv[1]), seed=sys.argv[2] if len(sys.argv) > 2 else 0)
    sys.exit(1 if crash_count else 0)
