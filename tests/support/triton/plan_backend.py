"""Stands in for Triton's TensorRT backend, which needs a GPU: ONNX Runtime runs `model.onnx` beside the plan.

As the real one does, it runs a batch as a whole, and fails it if none of the config's profiles takes its shapes.
"""

import json
import time
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        folder = Path(args["model_repository"], args["model_version"])
        self.session = onnxruntime.InferenceSession(folder / "model.onnx")
        self.manifest = json.loads((folder / "model.plan.json").read_text())
        self.log = folder / "runs.jsonl"

    def execute(self, requests):
        given = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        feed, sizes = {}, {}
        for spec in self.manifest["inputs"]:
            name = spec["name"]
            joined = np.concatenate([each[name] for each in given])
            feed[name] = joined if spec["shape"] else joined.reshape(())
            sizes[name] = joined.tolist() if spec.get("holds_shape") else feed[name].shape
        with self.log.open("a") as log:
            print(json.dumps(sizes), file=log)
        if not any(takes(profile, sizes) for profile in self.manifest["profiles"]):
            return [triton.InferenceResponse(error=triton.TritonError(f"no profile for {sizes}")) for _ in requests]
        time.sleep(0.01)  # Requests queue up meanwhile.
        ends = np.cumsum([len(next(iter(each.values()))) for each in given])[:-1]
        names = [output.name for output in self.session.get_outputs()]
        parts = [np.split(np.atleast_1d(output), ends) for output in self.session.run(None, feed)]
        return [triton.InferenceResponse(list(map(triton.Tensor, names, own))) for own in zip(*parts, strict=True)]


def takes(profile, sizes):
    return all(
        low <= size <= high
        for name, bounds in profile.items()
        for low, size, high in zip(bounds["min"], sizes[name], bounds["max"], strict=True)
    )
