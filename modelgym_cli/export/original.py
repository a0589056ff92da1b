"""The PyTorch model behind an ONNX file, as the first stage of a check."""

from collections.abc import Callable
from typing import Any

import torch

from modelgym_cli.errors import InputError, first_line, listing
from modelgym_cli.export.job import ExportJob, Tensors, named_tensors
from modelgym_cli.export.modules import for_inference
from modelgym_cli.export.quiet import quiet_libraries
from modelgym_cli.export.request import ExportRequest
from modelgym_cli.export.sources import open_jobs
from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.graph.source import Source
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.profiles import axis_roles


def pytorch_runner(original: Any, source: Source) -> Callable[[Feed], Feed]:
    """`original` is a module, a Hub id or a model folder. Inputs and outputs are matched by name."""
    names = [spec.name for spec in source.signature.outputs]
    job = original_job(original, source)

    def run(feed: Feed) -> Feed:
        try:
            with quiet_libraries(), for_inference(job.module) as module, torch.no_grad():
                found = job.call(module, {name: torch.tensor(array) for name, array in feed.items()})
        except Exception as error:  # The model's own code, which may raise anything.
            raise InputError(
                f"PyTorch cannot run the --against model on {listing(feed)}: {first_line(error)}",
                "Give the model that the ONNX file was exported from.",
            ) from error
        if not set(names) <= set(found) and len(names) == len(found):
            found = dict(zip(names, found.values(), strict=True))
        if not set(names) <= set(found):
            raise InputError(
                f"The ONNX file gives {listing(names)}, and the --against model gives {listing(found)}.",
                "Give the model that the ONNX file was exported from.",
            )
        return {name: found[name].numpy() for name in names}

    return run


def original_job(original: Any, source: Source, attention: str | None = "eager") -> ExportJob:
    """`attention` is transformers' name for an implementation. None is its own choice, the fastest."""
    if isinstance(original, torch.nn.Module):
        return ExportJob(original, _call_by_name, {}, type(original).__name__)
    name, recorded = str(original), ExportMetadata.from_properties(source.model.metadata_props)
    gives_features = any(spec.name == "last_hidden_state" for spec in source.signature.outputs)
    axes = axis_roles(source.signature.inputs)
    request = ExportRequest(
        name,
        task=recorded.task if recorded else "feature-extraction" if gives_features else None,
        revision=recorded.revision if recorded and recorded.source == name else None,
        component=recorded.component if recorded else None,
        with_cache="past" in axes.values(),
        dynamic_image_size="height" in axes,
        attention=attention,
    )
    with quiet_libraries(), open_jobs(request) as jobs:
        return jobs[0]


def _call_by_name(module: torch.nn.Module, inputs: Tensors) -> Tensors:
    return named_tensors(module(*inputs.values()) if len(inputs) == 1 else module(**inputs))
