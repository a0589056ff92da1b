"""Runs ONNX graphs with ONNX Runtime: exactly as written for a reference, or at full speed for a benchmark."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from modelgym_cli.errors import InputError, ToolError
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import Signature

RUNTIME_VERSION: str = onnxruntime.__version__
_FATAL_ONLY = 4
_CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"


class CpuSession:
    """Runs a graph on the CPU exactly as it is written."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        # Its fusions change masks, drop casts and run Q/DQ in integers, and each of those moves results.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        # An arena keeps the memory of the largest run for good, and sessions here live side by side.
        options.enable_cpu_mem_arena = False
        options.enable_mem_pattern = False
        # Reuse trusts the names of axes, and some files give one name to axes of different sizes.
        options.enable_mem_reuse = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = _FATAL_ONLY
        self._session = _load(path, options, [_CPU])
        self._output_names = [output.name for output in self._session.get_outputs()]

    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> Feed:
        """Return the named outputs, or all of them."""
        return _run(self._session, feed, self._output_names if outputs is None else list(outputs))


class TunedSession:
    """A `Runner` that is as fast as ONNX Runtime can be, on the GPU if its build and the machine allow."""

    profiles: tuple[Profile, ...] = ()

    def __init__(self, path: Path, signature: Signature, device: int, *, shapes_vary: bool = False) -> None:
        self.inputs = signature.inputs
        self.outputs = signature.outputs
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        # Each shape that comes twice would get a memory plan and a block of its own.
        options.enable_mem_pattern = not shapes_vary
        providers: list[Any] = [_CPU]
        if _CUDA in onnxruntime.get_available_providers():
            providers.insert(0, (_CUDA, {"device_id": device}))
        self._session = _load(path, options, providers)
        self._output_names = [output.name for output in self._session.get_outputs()]
        # It falls back to the CPU without a warning when CUDA's libraries are missing.
        self.provider: str = self._session.get_providers()[0]
        self.is_on_gpu = self.provider == _CUDA

    def run(self, inputs: Mapping[str, Any], *, poison_outputs: bool = False) -> Feed:
        """Return every output. No buffer is reused, so `poison_outputs` has nothing to do."""
        return _run(self._session, inputs, self._output_names)


def _load(path: Path, options: Any, providers: Sequence[Any]) -> Any:
    try:
        return onnxruntime.InferenceSession(path, options, providers=providers)
    except Exception as error:  # Its error types share no base class.
        from modelgym_cli.cpu.older_runtime import restated  # It loads the onnx package.

        with restated(path, str(error)) as copy:
            if copy:
                return _load(copy, options, providers)
        raise ToolError(
            f"ONNX Runtime {RUNTIME_VERSION} cannot load the graph: {_cause(error)}",
            "Without it there is no reference. Try: pip install -U onnxruntime",
        ) from error


def _run(session: Any, feed: Mapping[str, Any], names: list[str]) -> Feed:
    try:
        return dict(zip(names, session.run(names, feed), strict=True))
    except Exception as error:
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items())
        raise InputError(
            f"ONNX Runtime cannot run the model on {shapes}: {_cause(error)}",
            "Check that the model takes these shapes and values. Valid samples can be given as data.",
        ) from error


def _cause(error: Exception) -> str:
    """Return the end of ONNX Runtime's message, which says what went wrong, as one short line."""
    text = " ".join(str(error).split())
    return text.rpartition(" failed:")[2].removeprefix("[ONNXRuntimeError] : ").strip()[:400]
