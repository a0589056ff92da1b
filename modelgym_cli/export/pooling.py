"""Rebuilds a sentence-transformers model's pooling, projection and normalization from its config."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import load_file

from modelgym_cli.data.sentence_config import pooling_modes
from modelgym_cli.errors import InputError
from modelgym_cli.export.checkpoint import Checkpoint

_log = logging.getLogger(__name__)

_PROMPT_IS_POOLED = (
    "%s has include_prompt=false, and the exported file pools every token. "
    "With a prompt, its embeddings differ from those of sentence-transformers."
)
_USE_FEATURES = "--task feature-extraction exports the token vectors without it."


@dataclass(frozen=True, kw_only=True)
class SentenceModule:
    """One entry of a sentence-transformers model's modules.json."""

    kind: str
    """The name of its class, such as Pooling or Dense."""
    folder: str


def sentence_modules(checkpoint: Checkpoint) -> list[SentenceModule]:
    """Return a sentence encoder's modules in the order in which they run. Any other model has none."""
    entries = checkpoint.json("modules.json") or ()
    modules = [SentenceModule(kind=entry["type"].rpartition(".")[2], folder=entry["path"]) for entry in entries]
    return modules if any(module.kind == "Pooling" for module in modules) else []


class SentenceHead(torch.nn.Module):
    """Turns token vectors into one vector for each text, as the checkpoint's modules.json says."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        modules = sentence_modules(checkpoint)
        if not modules:
            raise InputError(f"{checkpoint.name} has no modules.json that says how to pool.", _USE_FEATURES)
        # The layers after pooling. This attribute's name goes into the names of exported nodes and weights.
        self.after = torch.nn.Sequential()
        for module in modules:
            if module.kind == "Pooling":
                config = _config(checkpoint, module.folder)
                self.modes = pooling_modes(config, _USE_FEATURES)
                if not config.get("include_prompt", True):
                    _log.warning(_PROMPT_IS_POOLED, checkpoint.name)
            elif module.kind == "Dense":
                self.after.extend(_dense_layers(checkpoint, module.folder))
            elif module.kind == "Normalize":
                self.after.append(_Normalize())
            elif module.kind != "Transformer":
                raise InputError(f"mgym cannot export {checkpoint.name}'s {module.kind} module.", _USE_FEATURES)

    def forward(self, tokens: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        """Return embeddings of shape [batch, width] for tokens of shape [batch, sequence, hidden]."""
        mask = attention_mask.unsqueeze(-1).to(tokens.dtype)
        vectors = [_pool(mode, tokens, mask) for mode in self.modes]
        pooled = torch.cat(vectors, dim=1) if len(vectors) > 1 else vectors[0]
        embedding: torch.Tensor = self.after(pooled)
        return embedding


class _Normalize(torch.nn.Module):
    def forward(self, embedding: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(embedding, dim=1)


def _config(checkpoint: Checkpoint, folder: str) -> Mapping[str, Any]:
    config: Mapping[str, Any] | None = checkpoint.json(f"{folder}/config.json")
    if config is None:
        raise InputError(f"{checkpoint.name} lacks {folder}/config.json.", "Copy the whole model folder.")
    return config


def _pool(mode: str, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mode == "cls":
        return tokens[:, 0]
    if mode == "max":
        return tokens.masked_fill(mask == 0, -1e9).amax(dim=1)
    # Every other mode is a weighted average of the tokens.
    weights = mask
    if mode in ("weightedmean", "lasttoken"):
        positions = torch.arange(1, tokens.shape[1] + 1, dtype=tokens.dtype)[:, None]
        weights = mask * positions
    if mode == "lasttoken":
        is_last = (weights == weights.amax(dim=1, keepdim=True)) & (weights > 0)
        weights = is_last.to(tokens.dtype)
    total_weight = weights.sum(dim=1).clamp(min=1e-9)
    weighted_sum = (tokens * weights).sum(dim=1)
    if mode == "mean_sqrt_len_tokens":
        return weighted_sum / total_weight.sqrt()
    return weighted_sum / total_weight


def _dense_layers(checkpoint: Checkpoint, folder: str) -> torch.nn.Sequential:
    config = _config(checkpoint, folder)
    weights = checkpoint.file(f"{folder}/model.safetensors")
    activation = getattr(torch.nn, config["activation_function"].rpartition(".")[2], None)
    if weights is None or activation is None:
        raise InputError(f"{folder} needs model.safetensors and an activation from torch.nn.", _USE_FEATURES)
    linear = torch.nn.Linear(config["in_features"], config["out_features"], bias=config["bias"])
    linear.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in load_file(weights).items()})
    return torch.nn.Sequential(linear, activation())
