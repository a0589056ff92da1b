"""Runs a module and its exported graph on the same generated inputs, at any sizes."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from modelgym_cli.cpu.session import CpuSession
from modelgym_cli.data.synthetic import generate
from modelgym_cli.errors import InputError, first_line
from modelgym_cli.export.job import ExportJob
from modelgym_cli.graph.io.saving import temporary_onnx_file
from modelgym_cli.metrics.tensor_error import ErrorTally
from modelgym_cli.tensors.axes import with_sums
from modelgym_cli.tensors.feeds import Array, Feed

# Both sides are fp32 on a CPU. Right exports of trained models differ by 1e-5 or less.
TOLERANCE = 1e-3

# The size of each dynamic axis, by name.
Sizes = Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class Run:
    """The outputs of PyTorch and of ONNX Runtime for one set of inputs."""

    sizes: Sizes
    expected: list[Array]
    actual: Feed


class Comparison:
    """A job's module beside the graph that was traced from it."""

    def __init__(self, job: ExportJob, model: ir.Model) -> None:
        self.job = job
        self.signature = job.signature(model)
        self._ranks_values = any(node.op_type == "TopK" for node in model.graph.all_nodes())
        with temporary_onnx_file(model) as path:
            self._session = CpuSession(path)

    def run(self, sizes: Sizes) -> Run:
        """Run both sides, and raise an InputError if either fails."""
        feed = self._feed(sizes)
        return Run(sizes=with_sums(sizes), expected=self._run_torch(feed), actual=self._session.run(feed))

    def works_in_torch(self, sizes: Sizes) -> bool:
        """Return whether the module gives finite outputs at these sizes."""
        try:
            outputs = self._run_torch(self._feed(sizes))
        except InputError:
            return False
        return all(np.isfinite(array).all() for array in outputs)

    def agrees(self, sizes: Sizes) -> bool:
        """Return whether both sides run at these sizes, and give the same outputs."""
        try:
            run = self.run(sizes)
        except InputError:
            return False
        tally = ErrorTally("")
        for expected, actual in zip(run.expected, run.actual.values(), strict=True):
            tally.add("", expected, actual, None)
        return tally.judge(TOLERANCE).passed

    def _feed(self, sizes: Sizes) -> Feed:
        sizes = with_sums(sizes)
        shapes = {}
        for spec in self.signature.inputs:
            shapes[spec.name] = tuple(axis if isinstance(axis, int) else sizes.get(axis or "", 1) for axis in spec.axes)
        # An input that holds a shape is drawn like any other here: the source's example says which values are valid.
        inputs = tuple(replace(spec, holds_shape=False) for spec in self.signature.inputs)
        return generate(replace(self.signature, inputs=inputs), shapes, np.random.default_rng(0))

    def _run_torch(self, feed: Feed) -> list[Array]:
        # The examples stand in for the inputs that the graph dropped as unused.
        inputs = self.job.examples | {name: torch.from_numpy(array.copy()) for name, array in feed.items()}
        try:
            with _OnnxTies() if self._ranks_values else nullcontext():
                return [tensor.numpy() for tensor in self.job.run(inputs).values()]
        except Exception as error:  # The model's own code, which may raise anything.
            raise InputError(f"PyTorch itself fails there: {first_line(error)}") from error


class _OnnxTies(torch.overrides.TorchFunctionMode):
    """Makes `topk` and `sort` put the first of equal values first, as ONNX does. PyTorch leaves the order open."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").removesuffix(".default")
        return _STABLE.get(name, func)(*args, **(kwargs or {}))


def _stable_sort(input: torch.Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Any:
    return torch.sort(input, dim=dim, descending=descending, stable=True)


def _stable_argsort(*args: Any, **kwargs: Any) -> Any:
    return _stable_sort(*args, **kwargs).indices


def _stable_topk(input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    values, indices = _stable_sort(input, dim, largest)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))


_STABLE: dict[str, Callable[..., Any]] = {"sort": _stable_sort, "argsort": _stable_argsort, "topk": _stable_topk}
