"""Runs ONNX graphs on the CPU with ONNX Runtime."""

from collections.abc import Sequence
from pathlib import Path

import onnxruntime

from modelgym_cli.errors import InputError, ToolError
from modelgym_cli.tensors.feeds import Feed

RUNTIME_VERSION: str = onnxruntime.__version__
_FATAL_ONLY = 4
_CUDA = "CUDAExecutionProvider"


class CpuSession:
    """A graph run exactly as it is written."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        # Its fusions change masks, drop casts and run Q/DQ in integers, and each of those moves results.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        # An arena keeps the memory of the largest run for good, and sessions here live side by side.
        options.enable_cpu_mem_arena = False
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = _FATAL_ONLY
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # Its error types share no base class.
            raise _load_failure(error) from error
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> Feed:
        names = self._outputs if outputs is None else list(outputs)
        try:
            return dict(zip(names, self._session.run(names, feed), strict=True))
        except Exception as error:
            raise _run_failure(feed, error) from error


def _cause(error: Exception) -> str:
    text = " ".join(str(error).split())
    return text.rpartition(" failed:")[2].removeprefix("[ONNXRuntimeError] : ").strip()[:400]


class TunedSession:
    """A graph run as fast as ONNX Runtime can, on the GPU if its build and the machine allow."""

    def __init__(self, path: Path, device: int) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        on_gpu = [(_CUDA, {"device_id": device})] if _CUDA in onnxruntime.get_available_providers() else []
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=[*on_gpu, "CPUExecutionProvider"])
        except Exception as error:
            raise _load_failure(error) from error
        # It falls back to the CPU without a word when CUDA's libraries are missing.
        self.provider: str = self._session.get_providers()[0]
        self.is_on_gpu = self.provider == _CUDA

    def run(self, feed: Feed) -> object:
        try:
            return self._session.run(None, feed)
        except Exception as error:
            raise _run_failure(feed, error) from error


def _load_failure(error: Exception) -> ToolError:
    return ToolError(
        f"ONNX Runtime {RUNTIME_VERSION} cannot load the graph: {_cause(error)}",
        "Without it there is no reference. Try: pip install -U onnxruntime",
    )


def _run_failure(feed: Feed, error: Exception) -> InputError:
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items())
    return InputError(
        f"ONNX Runtime cannot run the model on {shapes}: {_cause(error)}",
        "Check that the model takes these shapes and values. Valid samples can be given as data.",
    )
