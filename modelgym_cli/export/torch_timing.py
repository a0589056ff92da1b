"""Runs the PyTorch model as its users would for speed, to time it beside an engine."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from modelgym_cli.errors import InputError, ToolError, first_line
from modelgym_cli.export.job import Tensors
from modelgym_cli.export.original import original_job
from modelgym_cli.export.quiet import quiet_libraries
from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.graph.source import Source
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import TensorSpec


class TorchRunner:
    """A `Runner` for the PyTorch model behind an ONNX file: in fp16 on a GPU, or else in fp32 on the CPU.

    Args:
        model: A module, a Hub id or a model folder. None means the one that the ONNX file records.
        source: The ONNX file, which gives the inputs and outputs.
        device: The index of the GPU.
        compiled: Use `torch.compile`, which specializes the model to each shape and uses CUDA graphs.
        trust_remote_code: Run Python code that comes with the model.
    """

    def __init__(
        self, model: Any, source: Source, device: int, compiled: bool, *, trust_remote_code: bool = False
    ) -> None:
        model = model or _recorded_model(source)
        self.inputs = source.signature.inputs
        self.outputs = source.signature.outputs
        self.profiles: tuple[Profile, ...] = ()
        self.is_on_gpu = torch.cuda.is_available()
        if self.is_on_gpu:
            self._device = torch.device("cuda", device)
            self._dtype = torch.float16
            self._memory_before = torch.cuda.memory_reserved(self._device)
            self.name = f"{self._device}, fp16"
            self.outputs = tuple(_in_fp16(spec) for spec in self.outputs)
        else:
            self._device = torch.device("cpu")
            self._dtype = torch.float32
            self._memory_before = 0
            self.name = "cpu, fp32"
        job = original_job(copy.deepcopy(model), source, attention=None, trust_remote_code=trust_remote_code)
        module = job.module.to(self._device, self._dtype).eval()

        def call(inputs: Tensors) -> Tensors:
            return job.call(module, inputs)

        self._is_compiled = compiled
        self._call: Any = torch.compile(call, mode="reduce-overhead", dynamic=False) if compiled else call

    def run(self, feed: Mapping[str, Any], *, poison_outputs: bool = False) -> Feed:
        """Run the model once. PyTorch owns its output buffers, so `poison_outputs` changes nothing."""
        try:
            with torch.inference_mode():
                outputs = self._call(self._to_device(feed))
                return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
        except Exception as error:  # The model's own code, or the compiler, which may raise anything.
            tool = "torch.compile" if self._is_compiled else "PyTorch"
            raise ToolError(f"{tool} cannot run the model: {first_line(error)}", "Run with -v for more.") from error

    def gpu_times(self, feed: Mapping[str, Any], runs: int) -> list[float]:
        """Return the milliseconds that each of `runs` runs takes on the GPU, without the copies to and from it."""
        inputs = self._to_device(feed)
        event: Any = torch.cuda.Event
        events = [(event(enable_timing=True), event(enable_timing=True)) for _ in range(runs)]
        with torch.inference_mode(), torch.cuda.device(self._device):
            for start, end in events:
                start.record()
                self._call(inputs)
                end.record()
            torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in events]

    def memory(self) -> int:
        """Return the bytes of GPU memory that PyTorch has reserved since this runner was made."""
        return max(0, torch.cuda.memory_reserved(self._device) - self._memory_before)

    def close(self) -> None:
        """Free the model, its compiled code and its GPU memory."""
        self._call = None
        with quiet_libraries():
            torch.compiler.reset()
            torch.cuda.empty_cache()

    def _to_device(self, feed: Mapping[str, Any]) -> Tensors:
        tensors = {name: torch.from_numpy(array).to(self._device) for name, array in feed.items()}
        return {name: each.to(self._dtype) if each.is_floating_point() else each for name, each in tensors.items()}


def _recorded_model(source: Source) -> str:
    recorded = ExportMetadata.from_properties(source.model.metadata_props)
    # Only a Hugging Face export has a task, and only its source can be loaded again by name.
    if recorded is None or not recorded.task:
        raise InputError("The file does not say which PyTorch model it came from.", "Add --torch-model MODEL.")
    return recorded.source


def _in_fp16(spec: TensorSpec) -> TensorSpec:
    return replace(spec, dtype="float16") if spec.is_float else spec
