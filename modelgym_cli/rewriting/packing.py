"""Decides whether a model and its settings allow `--pack`, packs the graph, and checks it against the source."""

from collections.abc import Collection, Sequence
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
from modelgym_cli.graph.editing import all_values
from modelgym_cli.graph.io.saving import temporary_onnx_file
from modelgym_cli.graph.packing.encoder import pack_encoder
from modelgym_cli.graph.packing.probing import SHORTEST_ROW, UNPACKED_HINT, Samples
from modelgym_cli.graph.precision.summary import source_precision
from modelgym_cli.graph.repair.attention_operator import write_out_attention
from modelgym_cli.graph.repair.normalize import normalize, remove_unused
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.precision import PrecisionSettings
from modelgym_cli.tensors.feeds import Array, Feed, cast_feed
from modelgym_cli.tensors.packing import PackedRunner, is_packed
from modelgym_cli.tensors.padding import without_padding
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import Signature, TensorSpec

# The two fp32 graphs differ only in the order of their sums. This is a text's relative L2 error.
_CHECK_LIMIT = 1e-4
_MOST_RANDOM_TEXTS = 5


def row_length(signature: Signature, profile: Profile) -> int:
    """Return the tokens in a packed row, which is the profile's longest text. Refuse inputs that cannot be packed."""
    length = profile[_padding_mask(signature).name].max[1]
    if length < SHORTEST_ROW:
        raise InputError(f"Rows of {length} tokens are too short to pack.", f"Give --seq-len {SHORTEST_ROW} or more.")
    return length


def refuse_unpackable_settings(settings: PrecisionSettings) -> None:
    """Refuse the settings that measure the graph on samples, since those are padded."""
    is_calibrated = settings.calib_data is not None or settings.calib_table is not None
    if is_calibrated or (settings.precision.is_quantized and not settings.weights_only):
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
        padded = _PaddedModel(model, source.signature, mask, length)
        pack_encoder(model, mask, length, padded.probe)
        _check(padded, PackedRunner(CpuModel(model)), length)
    return replace(source, model=model, signature=read_signature(model))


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
    return mask


class _PaddedModel:
    """Runs the graph as it was before packing, on random texts, and gives any of its tensors."""

    def __init__(self, model: ir.Model, signature: Signature, mask: str, length: int) -> None:
        self.model = clone_model(model)
        self.mask = mask
        self._signature = signature
        shapes = {spec.name: (_MOST_RANDOM_TEXTS, length) for spec in signature.inputs}
        self._tokens = generate(signature, shapes, np.random.default_rng(0))
        # Packing renames some tensors while this is still in use.
        self._names = {value: value.name or "" for value in all_values(model)}

    def texts(self, lengths: Sequence[int]) -> Feed:
        """Return random texts of these lengths, padded to the longest."""
        feed = {name: array[: len(lengths), : max(lengths)] for name, array in self._tokens.items()}
        feed[self.mask] = np.arange(max(lengths)) < np.array(lengths)[:, None]
        return cast_feed(feed, self._signature.inputs)

    def probe(self, values: Sequence[ir.Value], batches: Sequence[Sequence[int]]) -> list[Samples]:
        """Return these tensors for each batch of random texts, which is given as their lengths."""
        runs = [self.texts(lengths) for lengths in batches]
        if computed := {self._names[value] for value in values} - runs[0].keys():
            session = self._session_for(computed)
            runs = [feed | session.run(feed) for feed in runs]
        return [{value: run[self._names[value]] for value in values} for run in runs]

    def _session_for(self, names: Collection[str]) -> CpuSession:
        """Load the graph with these outputs alone, since a run keeps every output in memory, asked for or not."""
        model = clone_model(self.model)
        model.graph.outputs.clear()
        model.graph.outputs.extend(value for node in model.graph for value in node.outputs if value.name in names)
        remove_unused(model)
        with temporary_onnx_file(model) as path:
            return CpuSession(path)


def _check(padded: _PaddedModel, packed: PackedRunner, length: int) -> None:
    """Compare the two graphs on a full row, on texts that share rows, on one text alone, and on a narrow batch."""
    reference = CpuModel(padded.model)
    for lengths in ([length, 1], [length // 3, 1, length // 2, 2, length // 5], [length // 2 + 1], [2, 3]):
        feed = padded.texts(lengths)
        expected, actual = reference.run(feed), packed.run(feed)
        for spec in packed.outputs:
            wanted = expected[spec.name]
            if spec.axes[1:2] == ("sequence",):
                wanted = without_padding(wanted, feed[padded.mask])
            _compare(spec.name, wanted, actual[spec.name], lengths)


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
