"""Decides whether a model and its settings allow `--pack`, packs the graph, and checks it against the source."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from modelgym_cli import progress
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.cpu.session import CpuSession
from modelgym_cli.data.synthetic import generate
from modelgym_cli.errors import InputError
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.cloning import clone_model
from modelgym_cli.graph.io.saving import temporary_onnx_file
from modelgym_cli.graph.packing.encoder import pack_encoder
from modelgym_cli.graph.packing.probing import SHORTEST_ROW, UNPACKED_HINT
from modelgym_cli.graph.precision.summary import source_precision
from modelgym_cli.graph.repair.attention_operator import write_out_attention
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.precision import PrecisionSettings
from modelgym_cli.settings.shapes import ShapeProfile
from modelgym_cli.tensors.feeds import Array, Feed, cast_feed
from modelgym_cli.tensors.packing import TOKENS, PackedRunner, is_packed
from modelgym_cli.tensors.padding import without_padding
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import Signature, TensorSpec

# The two fp32 graphs differ only in the order of their sums. This is a text's relative L2 error.
_CHECK_LIMIT = 1e-4
_SEGMENT_TYPES = ("int32", "int64", "float32")
# The ladder's row counts, as shares of the largest. Each costs build time, so there are few.
_LADDER = (1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)
# How many texts a row usually holds, and how short their mean length may be before they leave rows unfilled.
_USUAL_TEXTS_IN_A_ROW = 4
_SHORTEST_MEAN_LENGTH = 8


def row_length(signature: Signature, profile: Profile) -> int:
    """Return the tokens in a packed row, which is the profile's longest text. Refuse inputs that cannot be packed."""
    length = profile[_padding_mask(signature).name].max[1]
    if length < SHORTEST_ROW:
        raise InputError(f"Rows of {length} tokens are too short to pack.", f"Give --seq-len {SHORTEST_ROW} or more.")
    return length


def refuse_unpackable_settings(settings: PrecisionSettings) -> None:
    """Refuse the settings that measure the graph on samples, since those are padded."""
    if settings.has_ranges or (settings.precision.is_quantized and not settings.weights_only):
        raise InputError(
            "--pack does not work with calibration: --calib-data, --calib-table, or 8-bit activations.",
            "Build it in 16 bits without those flags, or drop --pack.",
        )


def pack(source: Source, length: int) -> Source:
    """Return a packed copy of the source, which has been shown to give the source's results."""
    mask = _padding_mask(source.signature).name
    model = source.clone().model
    with progress.task("Packing the graph"):
        normalize(model)
        if precision := source_precision(model):
            raise InputError(
                f"The model cannot be packed: it has {precision} nodes, so the result could not be checked exactly.",
                "Give the fp32 ONNX file, which mgym converts after packing it.",
            )
        write_out_attention(model)
        padded = _PaddedModel(model, source.signature, mask)
        pack_encoder(model, mask, length, padded.probe)
        _check(padded, PackedRunner(CpuModel(model)), length)
    return replace(source, model=model, signature=read_signature(model))


def text_profile(general: Profile) -> Profile:
    """Return the padded shapes that a packed engine is checked and timed on. Its batches count texts, not rows."""
    return {
        name: replace(bounds, min=(1, bounds.min[1]), max=(bounds.max[0] * _USUAL_TEXTS_IN_A_ROW, bounds.max[1]))
        for name, bounds in general.items()
    }


def ladder_of(profiles: Sequence[Profile]) -> tuple[int, ...]:
    """Return the row counts that get a profile of their own: the pinned batch sizes, or else a few up to the largest."""
    general, *pinned = (next(iter(profile.values())) for profile in profiles)
    most, length = general.max
    for pin in pinned:
        if pin.max[0] > most or pin.max[1] != length:
            raise InputError(
                f"With --pack, a pin is a number of full rows, and {pin.max[0]} by {pin.max[1]} tokens is not "
                f"up to {most} by {length}.",
                "Pin only the batch, up to --max-batch. Or drop --pin, since a packed engine has a ladder of its own.",
            )
    rows = {pin.max[0] for pin in pinned} or {1, *(math.ceil(most * share) for share in _LADDER)}
    return tuple(sorted(rows)) if most > 1 else ()


def row_profiles(inputs: Sequence[TensorSpec], general: Profile, ladder: Sequence[int]) -> list[Profile]:
    """Return the profiles of a packed plan with these inputs: any number of rows, and then each of the ladder's."""
    bounds = next(iter(general.values()))
    most, length = bounds.max
    ranges = [(1, bounds.opt[0], most), *((rows, rows, rows) for rows in ladder)]
    return [{spec.name: _bounds(spec, rows, length) for spec in inputs} for rows in ranges]


def _bounds(spec: TensorSpec, rows: tuple[int, int, int], length: int) -> ShapeProfile:
    width = spec.axes[1]
    assert isinstance(width, int)
    if spec.name == TOKENS:
        most = max(1, length // _SHORTEST_MEAN_LENGTH)
        rows = (1, rows[1] * min(_USUAL_TEXTS_IN_A_ROW, most), rows[2] * most)
    return ShapeProfile(spec.name, *((count, width) for count in rows))


def _padding_mask(signature: Signature) -> TensorSpec:
    """Return the mask of a model whose inputs are all `[texts, tokens]`, and refuse any other model."""
    if is_packed(signature.inputs):
        raise InputError("The model is packed already.", "Give the padded ONNX file that it was made from.")
    mask = signature.padding_mask
    if mask is None:
        raise InputError("The model cannot be packed: none of its inputs is a padding mask.", "Drop --pack.")
    for spec in signature.inputs:
        is_named_otherwise = any(a and b and a != b for a, b in zip(spec.axes, mask.axes, strict=False))
        if len(spec.axes) != 2 or len(spec.dynamic_axes()) != 2 or is_named_otherwise:
            raise InputError(
                f"The model cannot be packed: its input '{spec.name}' is {spec.shape_text()}.",
                "--pack is for text encoders, whose inputs all have one dynamic batch and one dynamic sequence axis.",
            )
    if mask.dtype not in _SEGMENT_TYPES:
        raise InputError(
            f"The model cannot be packed: its mask '{mask.name}' is {mask.dtype}, too narrow to number the texts.",
            "Export it with an int32 or int64 mask.",
        )
    return mask


class _PaddedModel:
    """Runs the graph as it was before packing, on random texts, and gives any of its tensors."""

    def __init__(self, model: ir.Model, signature: Signature, mask: str) -> None:
        self.signature = signature
        self.mask = mask
        self._rng = np.random.default_rng(0)
        # Packing renames some tensors while this is still in use.
        self._names = {value: value.name or "" for node in model.graph for value in node.outputs}
        exposed = clone_model(model)
        inner = [value for node in exposed.graph for value in node.outputs if value.name and not value.is_graph_output()]
        exposed.graph.outputs.extend(inner)
        with temporary_onnx_file(exposed) as path:
            self.session = CpuSession(path)

    def texts(self, lengths: Sequence[int]) -> Feed:
        """Return random texts of these lengths, padded to the longest."""
        shape = (len(lengths), max(lengths))
        feed = generate(self.signature, {spec.name: shape for spec in self.signature.inputs}, self._rng)
        feed[self.mask] = np.arange(shape[1]) < np.array(lengths)[:, None]
        return cast_feed(feed, self.signature.inputs)

    def probe(self, lengths: Sequence[int], values: Sequence[ir.Value]) -> dict[ir.Value, Array]:
        """Return these tensors for random texts of these lengths."""
        feed = self.texts(lengths)
        names = [self._names[value] for value in values if value in self._names]
        arrays = feed | (self.session.run(feed, names) if names else {})
        return {value: arrays[self._names.get(value) or value.name or ""] for value in values}


def _check(padded: _PaddedModel, packed: PackedRunner, length: int) -> None:
    """Compare the two graphs on a full row, on texts that share rows, and on one text alone."""
    names = [spec.name for spec in padded.signature.outputs]
    for lengths in ([length, 1], [length // 3, 1, length // 2, 2, length // 5], [length // 2 + 1]):
        feed = padded.texts(lengths)
        expected, actual = padded.session.run(feed, names), packed.run(feed)
        for name in names:
            is_per_token = any(spec.name == name and spec.axes[1:2] == ("sequence",) for spec in packed.outputs)
            wanted = without_padding(expected[name], feed[padded.mask]) if is_per_token else expected[name]
            _compare(name, wanted, actual[name], lengths)


def _compare(name: str, expected: Array, actual: Array, lengths: Sequence[int]) -> None:
    wanted, got = (array.reshape(len(lengths), -1).astype(np.float64) for array in (expected, actual))
    errors, sizes = np.linalg.norm(got - wanted, axis=1), np.linalg.norm(wanted, axis=1)
    # A lone score may lie near 0 by chance, where its relative error says nothing.
    scales = np.maximum(sizes, 1 if wanted.shape[1] == 1 else np.finfo(np.float32).tiny)
    for tokens, error in zip(lengths, errors / scales, strict=True):
        if not error <= _CHECK_LIMIT:
            raise InputError(
                f"The model cannot be packed: '{name}' changes by {error:.1e} for a text of {tokens} tokens, "
                "so it depends on the padding or on the other texts.",
                UNPACKED_HINT,
            )
