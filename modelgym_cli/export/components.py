"""Picks one tower out of a model that has several, such as CLIP's image encoder."""

from collections.abc import Mapping
from typing import Any

import torch

from modelgym_cli.errors import InputError, choices_hint
from modelgym_cli.export.examples import MAIN_INPUTS, ExampleMaker, Part, arguments_of, without_cache
from modelgym_cli.export.job import Tensors
from modelgym_cli.export.tasks import FEATURES

_MODALITY_BY_NAME = {"vision": "image", "image": "image", "text": "text", "audio": "audio"}
_MODALITY_BY_INPUT = {"pixel_values": "image", "input_ids": "text", "input_features": "audio", "input_values": "audio"}


def tower(model: Any, name: str, maker: ExampleMaker) -> Part:
    """Return the tower that `--component` names, by its modality or by its submodule's path."""
    towers = _find_towers(model)
    modality = _MODALITY_BY_NAME.get(name.lower())
    path = _paths_by_modality(towers).get(modality) if modality else _path_named(name, towers)
    if path is None:
        modalities = ["vision" if each == "image" else each for each in _paths_by_modality(towers)]
        hint = choices_hint(name, [*modalities, *towers], "Components")
        raise InputError(f"{type(model).__name__} has no component '{name}'.", hint)
    examples = maker.main_input(towers[path])

    def run_projected(module: Any, inputs: Tensors) -> Tensors:
        features = getattr(module, f"get_{modality}_features")(**inputs, **examples.options)
        return {f"{modality}_embeds": features if torch.is_tensor(features) else features.pooler_output}

    def run_alone(module: Any, inputs: Tensors) -> Tensors:
        result = module.get_submodule(path)(**inputs, **examples.options, **without_cache(towers[path]))
        return {key: result[key] for key in FEATURES.outputs if key in result}

    # A model that pairs texts with images or sounds projects each tower's vector into a space that they share.
    is_projected = modality and hasattr(model, f"get_{modality}_features") and hasattr(model, "get_text_features")
    return Part(examples=examples, call=run_projected if is_projected else run_alone, component=name)


def has_several_towers(model: Any) -> bool:
    """Return whether `--component` has a choice of towers in this model."""
    return len(_find_towers(model)) > 1


def _find_towers(model: Any) -> dict[str, Any]:
    """Return the outermost submodules that take exactly one kind of input, by path."""
    towers: dict[str, Any] = {}
    for path, module in model.named_modules():
        is_inside_a_tower = any(path.startswith(f"{outer}.") for outer in towers)
        if not path or is_inside_a_tower or not hasattr(module, "config"):
            continue
        if len(_main_inputs(module)) == 1:
            towers[path] = module
    return towers


def _main_inputs(module: Any) -> set[str]:
    return arguments_of(module).intersection(MAIN_INPUTS)


def _paths_by_modality(towers: Mapping[str, Any]) -> dict[str, str]:
    """Return the path of the first tower of each modality."""
    paths = {}
    for path, module in reversed(list(towers.items())):
        (main_input,) = _main_inputs(module)
        paths[_MODALITY_BY_INPUT[main_input]] = path
    return paths


def _path_named(name: str, towers: Mapping[str, Any]) -> str | None:
    """Find a tower by its whole path, or by the last part of it."""
    return next((path for path in towers if name in (path, path.rpartition(".")[2])), None)
