"""Runs inside Triton's Python backend, and answers the requests that Triton has batched with one call of `Pipeline`."""

import importlib
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from modelgym_cli.api.pipeline.pipeline import Pipeline
from modelgym_cli.data.sources import Kind
from modelgym_cli.errors import InputError, MgymError
from modelgym_cli.formats.triton.raw import IMAGE, SETTINGS_FILE, TEXT, TEXT_PAIR, read_pipeline_settings
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.settings.tasks import TaskName
from modelgym_cli.tasks.answers import Classification
from modelgym_cli.tensors.feeds import Array

Record = Mapping[str, Any]


class TritonPythonModel:
    """One instance of a model. Triton calls these methods by name, from one thread."""

    def initialize(self, args: Mapping[str, str]) -> None:
        """Load the model and its processor, on the GPU that Triton gave this instance."""
        self._triton = importlib.import_module("triton_python_backend_utils")
        folder = Path(args["model_repository"], args["model_version"])
        self._pipeline = _open_pipeline(folder, int(args["model_instance_device_id"]))
        self._kind = self._pipeline.kind_of(b"")
        self._pipeline.results([], self._kind)
        outputs = json.loads(args["model_config"])["output"]
        self._types = {each["name"]: self._triton.triton_string_to_numpy(each["data_type"]) for each in outputs}

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        """Return a response for each request. One that holds a bad sample gets an error, and no other does."""
        samples = [self._samples(request) for request in requests]
        try:
            records = iter(self._records(list(itertools.chain.from_iterable(samples))))
        except Exception as error:
            if len(requests) == 1:
                return [self._failure(error)]
            # The model itself failed, and only running each request alone shows whose sample did that.
            return [response for request in requests for response in self.execute([request])]
        return [self._response(list(itertools.islice(records, len(own)))) for own in samples]

    def finalize(self) -> None:
        """Free the engine and the threads."""
        self._pipeline.close()

    def _samples(self, request: Any) -> list[Any]:
        columns = {tensor.name(): tensor.as_numpy().ravel().tolist() for tensor in request.inputs()}
        if self._kind is Kind.IMAGES:
            # They stay bytes, since the pipeline would take a string for a path on the server.
            return [bytes(image) for image in columns[IMAGE]]
        given = [columns[name] for name in (TEXT, TEXT_PAIR) if name in columns]
        return [_decoded(texts) for texts in zip(*given, strict=True)]

    def _records(self, samples: Sequence[Any]) -> list[Record | InputError]:
        records: list[Record | InputError] = []
        for results in self._pipeline.results(samples, self._kind):
            for answer in results.answers():
                if isinstance(answer, InputError) or self._pipeline.task is TaskName.RAW:
                    records.append(answer)
                elif isinstance(answer, Classification):
                    records.append(asdict(answer))
                else:
                    records.append(results.task.record(answer))
        return records

    def _response(self, records: Sequence[Record | InputError]) -> Any:
        good = []
        for row, record in enumerate(records):
            if isinstance(record, InputError):
                return self._failure(InputError(f"Sample {row}: {record.message}", record.hint))
            good.append(record)
        columns = {name: _column([record[name] for record in good], dtype) for name, dtype in self._types.items()}
        return self._triton.InferenceResponse([self._triton.Tensor(name, array) for name, array in columns.items()])

    def _failure(self, error: Exception) -> Any:
        triton_error = self._triton.TritonError
        text = f"{error.message} {error.hint}" if isinstance(error, MgymError) else repr(error)
        code = triton_error.INVALID_ARG if isinstance(error, InputError) else triton_error.INTERNAL
        return self._triton.InferenceResponse(error=triton_error(text, code))


def _open_pipeline(folder: Path, device: int) -> Pipeline:
    options = asdict(read_pipeline_settings(folder / SETTINGS_FILE))
    loading = EngineOptions(
        sdk=options.pop("sdk"),
        device=device,
        plugins=tuple(folder / plugin for plugin in options.pop("plugins")),
        allow_host_code=options.pop("allow_host_code"),
    )
    if options["processor"]:
        options["processor"] = folder / options["processor"]
    return Pipeline(folder / options.pop("model"), engine_options=loading, **options)


def _decoded(texts: Sequence[bytes]) -> str | tuple[str, ...] | InputError:
    """Return a text or a pair, or the error that stands for it."""
    try:
        decoded = tuple(text.decode() for text in texts)
    except UnicodeDecodeError as error:
        return InputError(f"A text is not UTF-8, at byte {error.start}.", "Encode it as UTF-8.")
    return decoded[0] if len(decoded) == 1 else decoded


def _column(values: Sequence[Any], dtype: Any) -> Array:
    """Return a row for each value. Lists of entities or detections become JSON, and short arrays end in zeros."""
    if dtype is np.object_:
        encoded = [value.encode() if isinstance(value, str) else msgspec.json.encode(value) for value in values]
        return np.array(encoded, object)[:, None]
    rows = [np.atleast_1d(value) for value in values]
    column = np.zeros((len(rows), *np.max([row.shape for row in rows], axis=0)), dtype)
    for place, row in zip(column, rows, strict=True):
        place[tuple(map(slice, row.shape))] = row
    return column
