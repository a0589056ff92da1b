"""The one interface to anything that runs a model."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from modelgym_cli.errors import InputError, listing
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import Signature, TensorSpec


@runtime_checkable
class Runner(Protocol):
    """A loaded model that takes and gives NumPy arrays by name.

    `Engine` is one, and so are mgym's wrappers of ONNX Runtime and PyTorch. `verify` takes any object of this form in
    an engine's place.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    profiles: tuple[Profile, ...]
    """The ranges of input shapes that it takes. It is empty where any shape will do."""

    def run(self, inputs: Mapping[str, Any], *, poison_outputs: bool = False) -> Feed:
        """Run the model once, and return its outputs by name.

        Args:
            inputs: An array for each input, by name.
            poison_outputs: Fill any reused output buffers with NaN first, so that a value left unwritten shows.
        """
        ...


def check_interface(signature: Signature, runner: Runner, label: str) -> None:
    """Refuse a runner that has other inputs than the model, or lacks one of its outputs. `label` names the runner."""
    hint = "Give the ONNX file that it was built from."
    if _ranks(signature.inputs) != _ranks(runner.inputs):
        raise InputError(
            f"The model takes {_described(signature.inputs)}, but {label} takes {_described(runner.inputs)}.", hint
        )
    floats = {spec.name for spec in signature.inputs if spec.is_float}
    if pixels := [spec.name for spec in runner.inputs if spec.dtype == "uint8" and spec.name in floats]:
        raise InputError(
            f"The model takes '{pixels[0]}' as floats, but {label} takes it as uint8.",
            "If that is an engine built with --uint8-images, put its manifest beside it, which says how they relate.",
        )
    missing = _ranks(signature.outputs).keys() - _ranks(runner.outputs).keys()
    if missing:
        raise InputError(
            f"The model gives {listing(sorted(missing))}, but {label} gives only {_described(runner.outputs)}.", hint
        )


def _ranks(specs: tuple[TensorSpec, ...]) -> dict[str, int]:
    return {spec.name: len(spec.axes) for spec in specs}


def _described(specs: tuple[TensorSpec, ...]) -> str:
    return listing(f"{spec.name} {spec.shape_text()}" for spec in specs)
