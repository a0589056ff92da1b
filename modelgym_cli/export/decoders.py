"""Decoders: the second half of an encoder-decoder model, and any decoder with its key and value cache."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from modelgym_cli.errors import InputError
from modelgym_cli.export.examples import ExampleMaker, Examples, arguments_of
from modelgym_cli.export.job import Tensors
from modelgym_cli.tensors.profiles import DEFAULT_SEQ_LEN
from modelgym_cli.tensors.signature import AxisLimit, ValueRange

Call = Callable[[Any, Tensors], Tensors]
Step = Callable[[Any, Tensors, Any], Any]

_PAST, _TOTAL = "past_sequence", "past_sequence + sequence"
_TRACED_PAST = 5
# transformers 5.17 has the first name, and 5.27 the second.
_CACHE_ARGUMENTS = frozenset({"past_key_values", "cache"})
# Generated values fill their range with this many standard deviations.
_DEVIATIONS = 2.4


def _like_real(tensor: torch.Tensor) -> ValueRange:
    reach = float(f"{_DEVIATIONS * float(tensor.std()):.2g}")
    return ValueRange(-reach, reach)


def _caching(module: Any, cache: Any) -> dict[str, Any]:
    names = sorted(arguments_of(module) & _CACHE_ARGUMENTS)[:1]
    return {"use_cache": cache is not None, **dict.fromkeys(names, cache)}


def second_half(model: Any, maker: ExampleMaker, encoder: Examples) -> tuple[Examples, Step]:
    with torch.no_grad():
        states = model.get_encoder()(**encoder.tensors, **encoder.options).last_hidden_state
    decoder = model.get_decoder()
    tokens = maker.text(decoder, config=decoder.config)
    # Shorter than the encoder's, so that the trace cannot take the two lengths for one.
    ids = tokens.tensors["input_ids"][:, : -1 if maker.request.dynamic_seq else None].clone()
    tensors = {"input_ids": ids, "encoder_hidden_states": states}
    axes = {"input_ids": {0: "batch", 1: "sequence"}, "encoder_hidden_states": {0: "batch"}}
    limits = dict(tokens.limits)
    if varying := [limit for axis, limit in encoder.limits.items() if axis != "batch"]:
        length = states.shape[1]
        limits["encoder_sequence"] = varying[0] if "sequence" in encoder.limits else AxisLimit(1, None, 4 * length)
        axes["encoder_hidden_states"][1] = "encoder_sequence"
    if "input_ids" in encoder.tensors:
        tensors["encoder_attention_mask"] = encoder.tensors["attention_mask"].clone()
        axes["encoder_attention_mask"] = axes["encoder_hidden_states"]

    def step(module: Any, inputs: Tensors, cache: Any) -> Any:
        mask = {"attention_mask": inputs["encoder_attention_mask"]} if "encoder_attention_mask" in inputs else {}
        return module(
            encoder_outputs=BaseModelOutput(last_hidden_state=inputs["encoder_hidden_states"]),
            decoder_input_ids=inputs["input_ids"],
            **_caching(module, None if cache is None else EncoderDecoderCache(cache, DynamicCache())),
            **mask,
        )

    return Examples(tensors, axes, limits, value_ranges={"encoder_hidden_states": _like_real(states)}), step


def causal_step(module: Any, inputs: Tensors, cache: Any) -> Any:
    """Positions are counted over real tokens, as `generate` counts them, so that padding may be on the left."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    positions = (mask.cumsum(1) - 1).clamp(min=0).narrow(1, mask.shape[1] - ids.shape[1], ids.shape[1])
    options = {"position_ids": positions} if "position_ids" in arguments_of(module) else {}
    return module(input_ids=ids, attention_mask=mask, **_caching(module, cache), **options)


def with_cache(model: Any, examples: Examples, step: Step, is_dynamic: bool) -> tuple[Examples, Call]:
    """One graph serves the prompt, with a cache of length 0, and every token after it."""
    if not arguments_of(model) & _CACHE_ARGUMENTS:
        raise InputError(f"{type(model).__name__} keeps no key and value cache.", "Drop --with-cache.")
    prompt = {
        name: tensor[:, :1].repeat(1, _TRACED_PAST) if "sequence" in examples.axes[name].values() else tensor
        for name, tensor in examples.tensors.items()
    }
    with torch.no_grad():
        step(model, prompt, filled := DynamicCache())
    past = {name: tensor.clone() for name, tensor in _named(filled, "past_key_values").items()}
    tensors = examples.tensors | past
    axes = examples.axes | {name: {0: "batch", 2: _PAST} for name in past}
    limit = examples.limits["sequence"]
    # The prompt and the cache share the model's positions.
    half = (limit.max or 2**31) // 2
    usual = min(limit.default or 1, half)
    # A fixed length is that of one step, and says nothing of how far the cache will grow.
    reach = usual if is_dynamic else min(DEFAULT_SEQ_LEN, half)
    limits = {**examples.limits, "sequence": replace(limit, default=usual), _PAST: AxisLimit(0, limit.max, reach)}
    if "attention_mask" in tensors:
        tensors["attention_mask"] = torch.cat([prompt["attention_mask"], tensors["attention_mask"]], 1)
        axes["attention_mask"], limits[_TOTAL] = {0: "batch", 1: _TOTAL}, AxisLimit(1, limit.max)

    def call(module: Any, inputs: Tensors) -> Tensors:
        cache, held = DynamicCache(), [inputs[name] for name in past]
        for layer, (keys, values) in enumerate(zip(held[::2], held[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = step(module, inputs, cache).logits
        return {"logits": logits, **_named(cache, "present")}

    ranges = {**examples.value_ranges, **{name: _like_real(tensor) for name, tensor in past.items()}}
    return Examples(tensors, axes, limits, value_ranges=ranges), call


def _named(cache: Any, prefix: str) -> Tensors:
    return {
        f"{prefix}.{index}.{role}": tensor
        for index, layer in enumerate(cache.layers)
        for role, tensor in (("key", layer.keys), ("value", layer.values))
    }
