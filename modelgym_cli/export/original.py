"""Finds the PyTorch model that an ONNX file was exported from, and runs it as `verify`'s reference."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from modelgym_cli.errors import InputError, first_line, listing
from modelgym_cli.export.job import ExportJob, Tensors
from modelgym_cli.export.modules import for_inference
from modelgym_cli.export.outputs import named_tensors
from modelgym_cli.export.quiet import quiet_libraries
from modelgym_cli.export.request import ExportRequest
from modelgym_cli.export.sources import open_jobs
from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.graph.source import Source
from modelgym_cli.tensors.axes import axis_roles
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import Signature

_GIVE_THE_ORIGINAL = "Give the model that the ONNX file was exported from."


class TorchReference:
    """A `Runner` for a PyTorch model in fp32 on the CPU, with the inputs and outputs of its ONNX file."""

    def __init__(self, job: ExportJob, signature: Signature) -> None:
        self._job = job
        self.inputs = signature.inputs
        self.outputs = signature.outputs
        self.profiles: tuple[Profile, ...] = ()

    def run(self, feed: Mapping[str, Any], *, poison_outputs: bool = False) -> Feed:
        """Run the model once. PyTorch reuses no output buffer, so `poison_outputs` changes nothing."""
        try:
            with quiet_libraries(), for_inference(self._job.module) as module, torch.no_grad():
                outputs = self._job.call(module, {name: torch.tensor(array) for name, array in feed.items()})
        except Exception as error:  # The model's own code, which may raise anything.
            raise InputError(
                f"PyTorch cannot run the --against model on {listing(feed)}: {first_line(error)}", _GIVE_THE_ORIGINAL
            ) from error
        return {name: tensor.numpy() for name, tensor in self._match_outputs(outputs).items()}

    def _match_outputs(self, outputs: Tensors) -> Tensors:
        """Pair PyTorch's outputs with the ONNX file's by name, or failing that by position."""
        names = [spec.name for spec in self.outputs]
        if all(name in outputs for name in names):
            return {name: outputs[name] for name in names}
        if len(names) == len(outputs):
            return dict(zip(names, outputs.values(), strict=True))
        raise InputError(
            f"The ONNX file gives {listing(names)}, and the --against model gives {listing(outputs)}.",
            _GIVE_THE_ORIGINAL,
        )


def pytorch_runner(original: Any, source: Source, *, trust_remote_code: bool = False) -> TorchReference:
    """Load `original`, which is a module, a Hub id or a model folder, to compare the ONNX file with."""
    return TorchReference(original_job(original, source, trust_remote_code=trust_remote_code), source.signature)


def original_job(
    original: Any, source: Source, attention: str | None = "eager", *, trust_remote_code: bool = False
) -> ExportJob:
    """Prepare a module, a Hub id or a model folder so that it takes and gives what the ONNX file does.

    `attention` is transformers' name for an implementation. None lets it choose the fastest.
    """
    if isinstance(original, torch.nn.Module):
        return ExportJob(module=original, call=_call_by_name, examples={}, source=type(original).__name__)
    request = replace(_request_that_gave(source, str(original), attention), trust_remote_code=trust_remote_code)
    with quiet_libraries(), open_jobs(request) as jobs:
        return jobs[0]


def _request_that_gave(source: Source, name: str, attention: str | None) -> ExportRequest:
    """Work out the options that the file was exported with, from its metadata and its signature."""
    task = revision = component = None
    if recorded := ExportMetadata.from_properties(source.model.metadata_props):
        task = recorded.task
        component = recorded.component
        if recorded.source == name:
            revision = recorded.revision
    elif any(spec.name == "last_hidden_state" for spec in source.signature.outputs):
        task = "feature-extraction"
    roles = axis_roles(source.signature.inputs)
    return ExportRequest(
        source=name,
        task=task,
        revision=revision,
        component=component,
        with_cache="past" in roles.values(),
        dynamic_image_size="height" in roles,
        attention=attention,
    )


def _call_by_name(module: torch.nn.Module, inputs: Tensors) -> Tensors:
    # A lone input goes by position, so its name in the file need not be the argument's.
    if len(inputs) == 1:
        return named_tensors(module(*inputs.values()))
    return named_tensors(module(**inputs))
