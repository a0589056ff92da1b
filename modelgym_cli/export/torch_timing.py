"""Runs the PyTorch model as its users would for speed, to set beside an engine."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from modelgym_cli.errors import InputError, ToolError, first_line
from modelgym_cli.export.job import Tensors
from modelgym_cli.export.original import original_job
from modelgym_cli.export.quiet import quiet_libraries
from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.graph.source import Source
from modelgym_cli.tensors.feeds import Feed


class TorchRunner:
    """In fp16 on a GPU, else in fp32. Compiled, it is specialized to each shape and uses CUDA graphs."""

    def __init__(self, model: Any, source: Source, device: int, compiled: bool) -> None:
        recorded = ExportMetadata.from_properties(source.model.metadata_props)
        model = model or (recorded.source if recorded and recorded.task else None)
        if model is None:
            raise InputError("The file does not say which PyTorch model it came from.", "Add --torch-model MODEL.")
        self.is_on_gpu = torch.cuda.is_available()
        self._device = torch.device("cuda", device) if self.is_on_gpu else torch.device("cpu")
        self._dtype = torch.float16 if self.is_on_gpu else torch.float32
        self.name = f"{self._device}, {'fp16' if self.is_on_gpu else 'fp32'}"
        self._start = torch.cuda.memory_reserved(self._device) if self.is_on_gpu else 0
        job = original_job(copy.deepcopy(model), source, attention=None)
        module = job.module.to(self._device, self._dtype).eval()

        def call(inputs: Tensors) -> Tensors:
            return job.call(module, inputs)

        self._is_compiled = compiled
        self._call: Any = torch.compile(call, mode="reduce-overhead", dynamic=False) if compiled else call

    def _placed(self, feed: Mapping[str, Any]) -> Tensors:
        tensors = {name: torch.from_numpy(array).to(self._device) for name, array in feed.items()}
        return {name: each.to(self._dtype) if each.is_floating_point() else each for name, each in tensors.items()}

    def run(self, feed: Feed) -> Feed:
        try:
            with torch.inference_mode():
                return {name: each.cpu().numpy() for name, each in self._call(self._placed(feed)).items()}
        except Exception as error:  # The model's own code, or the compiler, which may raise anything.
            what = "torch.compile" if self._is_compiled else "PyTorch"
            raise ToolError(f"{what} cannot run the model: {first_line(error)}", "Run with -v for more.") from error

    def gpu_times(self, feed: Mapping[str, Any], runs: int) -> list[float]:
        event: Any = torch.cuda.Event
        inputs, pairs = self._placed(feed), [[event(enable_timing=True) for _ in "ab"] for _ in range(runs)]
        with torch.inference_mode(), torch.cuda.device(self._device):
            for start, end in pairs:
                start.record()
                self._call(inputs)
                end.record()
            torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in pairs]

    def memory(self) -> int:
        return max(0, torch.cuda.memory_reserved(self._device) - self._start)

    def close(self) -> None:
        self._call = None
        with quiet_libraries():
            torch.compiler.reset()
            torch.cuda.empty_cache()
