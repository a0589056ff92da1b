"""Finds what a build did in place of what it was asked. TensorRT only logs that, and builds on."""

import logging
import re
from dataclasses import dataclass
from typing import Any

from modelgym_cli.errors import listing
from modelgym_cli.trt.log import Transcript
from modelgym_cli.trt.sdk import Sdk

_log = logging.getLogger(__name__)

_MOVED_TO_GPU = (
    re.compile(r"Layer '(.+)' \(\w+\): Unsupported on DLA"),
    re.compile(r"Switching to GPU for layer (.+)"),
    re.compile(r"Validation failed for DLA layer: (.+)\. Switching to GPU"),
)
_MISSING_SCALE = re.compile(r"Missing scale and zero-point for tensor (.+), expect fall back")


@dataclass(frozen=True, kw_only=True)
class Fallbacks:
    """Where an engine falls short of its settings. None means that the build could not fall back that way."""

    gpu_layers: list[str] | None = None
    """The layers of a DLA build that run on the GPU."""
    unscaled_tensors: list[str] | None = None
    """The tensors of a weakly typed INT8 build that have no scale."""

    def to_json(self) -> dict[str, list[str]]:
        """Return the lists that apply, as a manifest's settings hold them."""
        lists = {"gpu_fallback_layers": self.gpu_layers, "tensors_without_scales": self.unscaled_tensors}
        return {key: names for key, names in lists.items() if names is not None}

    def warn(self) -> None:
        """Give one warning for each kind, since TensorRT's own can run to hundreds."""
        if self.gpu_layers:
            _log.warning("The DLA cannot run these layers, so the GPU does: %s.", listing(self.gpu_layers))
        if self.unscaled_tensors:
            _log.warning(
                "These tensors have no INT8 scale, so the layers that read or write them stay in float: %s.",
                listing(self.unscaled_tensors),
            )


def layers_on_gpu(sdk: Sdk, network: Any, config: Any, log: Transcript) -> list[str]:
    """Return the layers that a finished DLA build left to the GPU. Constants compute nothing, and are left out."""
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    constants = {layer.name for layer in layers if layer.type == sdk.api.LayerType.CONSTANT}
    unsupported = [layer.name for layer in layers if not config.can_run_on_DLA(layer)]
    # Only the log tells of a layer that the DLA has, and that the builder moved all the same.
    moved = [name for pattern in _MOVED_TO_GPU for name in _named_in_warnings(pattern, log)]
    return [name for name in dict.fromkeys([*unsupported, *moved]) if name not in constants]


def tensors_without_scales(log: Transcript) -> list[str]:
    """Return the tensors for which a finished build found no scale in its calibration cache."""
    return list(dict.fromkeys(_named_in_warnings(_MISSING_SCALE, log)))


def _named_in_warnings(pattern: re.Pattern[str], log: Transcript) -> list[str]:
    return [name for warning in log.warnings for name in pattern.findall(warning)]
