"""Prepares decoders: that of an encoder-decoder model, and any decoder with its key and value cache."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from modelgym_cli.errors import InputError
from modelgym_cli.export.examples import ExampleMaker, Examples, Part, arguments_of
from modelgym_cli.export.job import Tensors
from modelgym_cli.tensors.resolving import DEFAULT_SEQ_LEN
from modelgym_cli.tensors.signature import AxisLimit, ValueRange

# Runs a decoder once on named inputs, and adds to the cache if it is given one.
Step = Callable[[Any, Tensors, Any], Any]

_PAST_AXIS = "past_sequence"
_TOTAL_AXIS = "past_sequence + sequence"
_TRACED_PAST_LENGTH = 5
# transformers 5.17 has the first name, and 5.27 the second.
_CACHE_ARGUMENTS = frozenset({"past_key_values", "cache"})
# Generated values fill their range with this many standard deviations.
_DEVIATIONS = 2.4


def causal_step(module: Any, inputs: Tensors, cache: Any) -> Any:
    """Run a decoder-only model once."""
    ids = inputs["input_ids"]
    mask = inputs["attention_mask"]
    # Positions are counted over real tokens, as `generate` counts them, so that padding may be on the left.
    all_positions = (mask.cumsum(1) - 1).clamp(min=0)
    positions = all_positions.narrow(1, mask.shape[1] - ids.shape[1], ids.shape[1])
    options = _cache_arguments(module, cache)
    if "position_ids" in arguments_of(module):
        options["position_ids"] = positions
    return module(input_ids=ids, attention_mask=mask, **options)


def seq2seq_step(module: Any, inputs: Tensors, cache: Any) -> Any:
    """Run an encoder-decoder model's decoder once. The cache holds self-attention only."""
    if cache is not None:
        cache = EncoderDecoderCache(cache, DynamicCache())
    options = _cache_arguments(module, cache)
    if "encoder_attention_mask" in inputs:
        options["attention_mask"] = inputs["encoder_attention_mask"]
    return module(
        encoder_outputs=BaseModelOutput(last_hidden_state=inputs["encoder_hidden_states"]),
        decoder_input_ids=inputs["input_ids"],
        **options,
    )


def _cache_arguments(module: Any, cache: Any) -> dict[str, Any]:
    options: dict[str, Any] = {"use_cache": cache is not None}
    if names := sorted(arguments_of(module) & _CACHE_ARGUMENTS):
        options[names[0]] = cache
    return options


def seq2seq_decoder(model: Any, maker: ExampleMaker, encoder: Examples) -> Part:
    """Return the decoder of an encoder-decoder model, given the encoder's examples."""
    examples = _seq2seq_examples(model, maker, encoder)
    if maker.request.with_cache:
        return replace(with_cache(model, examples, seq2seq_step, maker.request.dynamic_seq), component="decoder")

    def call(module: Any, inputs: Tensors) -> Tensors:
        return {"logits": seq2seq_step(module, inputs, None).logits}

    return Part(examples=examples, call=call, component="decoder")


def _seq2seq_examples(model: Any, maker: ExampleMaker, encoder: Examples) -> Examples:
    with torch.no_grad():
        states = model.get_encoder()(**encoder.tensors, **encoder.options).last_hidden_state
    decoder = model.get_decoder()
    text = maker.text(decoder, config=decoder.config)
    ids = text.tensors["input_ids"]
    if maker.request.dynamic_seq:
        # It is shorter than the encoder's, so that the trace cannot take the two lengths for one.
        ids = ids[:, :-1]
    tensors = {"input_ids": ids.clone(), "encoder_hidden_states": states}
    axes = {"input_ids": {0: "batch", 1: "sequence"}, "encoder_hidden_states": {0: "batch"}}
    limits = dict(text.limits)
    if encoder.limits:
        # An image's or a recording's own limits count pixels or samples, not the encoder's states.
        limits["encoder_sequence"] = encoder.limits.get("sequence", AxisLimit(default=4 * states.shape[1]))
        axes["encoder_hidden_states"][1] = "encoder_sequence"
    if "input_ids" in encoder.tensors:
        tensors["encoder_attention_mask"] = encoder.tensors["attention_mask"].clone()
        axes["encoder_attention_mask"] = axes["encoder_hidden_states"]
    value_ranges = {"encoder_hidden_states": _typical_range(states)}
    return Examples(tensors=tensors, axes=axes, limits=limits, value_ranges=value_ranges)


def with_cache(model: Any, examples: Examples, step: Step, dynamic_seq: bool) -> Part:
    """Return a decoder that takes `past_key_values.*` and gives `present.*`.

    One graph serves the prompt, with a cache of length 0, and every token after it.
    """
    if not arguments_of(model) & _CACHE_ARGUMENTS:
        raise InputError(f"{type(model).__name__} keeps no key and value cache.", "Drop --with-cache.")
    prompt = _short_prompt(examples)
    past = _cache_after(model, step, prompt)
    tensors = examples.tensors | past
    axes = examples.axes | {name: {0: "batch", 2: _PAST_AXIS} for name in past}
    limits = _cache_limits(examples.limits, dynamic_seq)
    value_ranges = {**examples.value_ranges, **{name: _typical_range(tensor) for name, tensor in past.items()}}
    if "attention_mask" in tensors:
        # The mask covers the cached tokens as well as the new ones.
        tensors["attention_mask"] = torch.cat([prompt["attention_mask"], tensors["attention_mask"]], 1)
        axes["attention_mask"] = {0: "batch", 1: _TOTAL_AXIS}
        limits[_TOTAL_AXIS] = AxisLimit(max=limits["sequence"].max)

    def call(module: Any, inputs: Tensors) -> Tensors:
        cache = _as_cache([inputs[name] for name in past])
        logits = step(module, inputs, cache).logits
        return {"logits": logits, **_as_tensors(cache, "present")}

    return Part(examples=Examples(tensors=tensors, axes=axes, limits=limits, value_ranges=value_ranges), call=call)


def _short_prompt(examples: Examples) -> Tensors:
    """Return the examples with each sequence made a few copies of its first token."""
    prompt = dict(examples.tensors)
    for name, tensor in examples.tensors.items():
        if "sequence" in examples.axes[name].values():
            prompt[name] = tensor[:, :1].repeat(1, _TRACED_PAST_LENGTH)
    return prompt


def _cache_after(model: Any, step: Step, prompt: Tensors) -> Tensors:
    """Run the prompt, and return the keys and values that it leaves in the cache."""
    cache = DynamicCache()
    with torch.no_grad():
        step(model, prompt, cache)
    return {name: tensor.clone() for name, tensor in _as_tensors(cache, "past_key_values").items()}


def _cache_limits(limits: Mapping[str, AxisLimit], dynamic_seq: bool) -> dict[str, AxisLimit]:
    """Add the cache's limit. The prompt and the cache share the model's positions, so each defaults to half at most."""
    sequence = limits["sequence"]
    half = (sequence.max or 2**31) // 2
    prompt_length = min(sequence.default or 1, half)
    # A fixed length is that of one step, and says nothing of how far the cache will grow.
    past_length = prompt_length if dynamic_seq else min(DEFAULT_SEQ_LEN, half)
    return {
        **limits,
        "sequence": replace(sequence, default=prompt_length),
        _PAST_AXIS: AxisLimit(min=0, max=sequence.max, default=past_length),
    }


def _as_tensors(cache: Any, prefix: str) -> Tensors:
    tensors = {}
    for index, layer in enumerate(cache.layers):
        tensors[f"{prefix}.{index}.key"] = layer.keys
        tensors[f"{prefix}.{index}.value"] = layer.values
    return tensors


def _as_cache(tensors: list[torch.Tensor]) -> Any:
    """Fill a cache from each layer's keys and then its values, the order in which `_as_tensors` gives them."""
    cache = DynamicCache()
    for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, layer)
    return cache


def _typical_range(tensor: torch.Tensor) -> ValueRange:
    """Return the range in which generated values have the spread of this real tensor, to two significant digits."""
    bound = float(f"{_DEVIATIONS * float(tensor.std()):.2g}")
    return ValueRange(-bound, bound)
