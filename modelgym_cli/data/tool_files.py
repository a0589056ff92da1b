"""Reads inputs that other tools saved: Polygraphy's JSON and ONNX's test_data_set folders."""

import base64
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from modelgym_cli.data.numpy_files import NPY_ERRORS
from modelgym_cli.errors import InputError, first_line
from modelgym_cli.files.text import open_text
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import TensorSpec


def read_polygraphy(path: Path) -> Iterator[Feed]:
    """Yield the feeds in a file from `polygraphy run --save-inputs`."""
    try:
        with open_text(path) as file:
            document = json.load(file)
        feeds = document if isinstance(document, list) else [document]
        for feed in feeds:
            yield {name: _polygraphy_array(value) for name, value in feed.items()}
    except (*NPY_ERRORS, KeyError, AttributeError, RecursionError) as error:
        raise InputError(
            f"Cannot read {path} as Polygraphy's inputs: {first_line(error)}.",
            "Save them with polygraphy run --save-inputs. Text goes in a .jsonl file, one sample a line.",
        ) from error


def _polygraphy_array(value: Any) -> Array:
    if not isinstance(value, dict):
        return np.asarray(value)
    if "values" in value:
        return _polygraphy_array(value["values"])
    array: Array = np.load(io.BytesIO(base64.b64decode(value["array"], validate=True)), allow_pickle=False)
    return array


def read_test_data_set(folder: Path, inputs: Sequence[TensorSpec]) -> Feed:
    """Read a folder of input_N.pb files. A tensor goes to the input that it names, or else to input N."""
    feed = {}
    for index, spec in enumerate(inputs):
        path = folder / f"input_{index}.pb"
        try:
            tensor = onnx.load_tensor(path)
            if tensor.external_data:
                raise ValueError("its data is in another file")
            is_named = any(tensor.name == each.name for each in inputs)
            feed[tensor.name if is_named else spec.name] = onnx.numpy_helper.to_array(tensor)
        except (*NPY_ERRORS, OSError, DecodeError, KeyError) as error:
            raise InputError(
                f"Cannot read {path}: {first_line(error)}.", f"The model needs {len(inputs)} such input files."
            ) from error
    return feed
