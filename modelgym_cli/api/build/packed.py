"""Chooses the profiles for `--pack`, which puts several texts in each fixed-length row in place of padding them.

The ladder is the list of row counts that get a static profile each. The manifest still shows the padded model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from modelgym_cli.compat.python import Self
from modelgym_cli.errors import InputError
from modelgym_cli.formats.manifest import Manifest, PackingRecord
from modelgym_cli.rewriting.packing import row_length
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.settings.shapes import ShapeProfile
from modelgym_cli.tensors.packing import TOKENS
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import Signature, TensorSpec

# The ladder's lowest row counts, after which they double. Each costs build time, so there are few. A batch that lies
# between two high ones is split into two runs.
_FIRST_STEPS = (1, 4, 8, 12, 16)
_USUAL_TEXTS_IN_A_ROW = 4
# Texts that are shorter than this on average leave rows unfilled.
_SHORTEST_MEAN_LENGTH = 8


@dataclass(frozen=True, kw_only=True)
class PackedBuild:
    """The shapes of one build with `--pack`."""

    source: Signature
    general: Profile
    """The profile that the model would have had, whose batch sizes now count rows."""
    row_length: int
    ladder: tuple[int, ...]

    @classmethod
    def of(cls, spec: BuildSpec, source: Signature, profiles: Sequence[Profile]) -> Self:
        """Take the shapes from the model's padded profiles, and refuse the settings that a packed build cannot have."""
        if spec.builder.weakly_typed or spec.builder.dla_core is not None:
            raise InputError("--pack does not work with --weakly-typed, or on a DLA.", "Drop one of the two.")
        length = row_length(source, profiles[0])
        return cls(source=source, general=profiles[0], row_length=length, ladder=_ladder(profiles))

    def plan_profiles(self, packed: Signature) -> list[Profile]:
        """Return the plan's profiles: one for any number of rows, and then the ladder's."""
        bounds = _bounds_of(self.general)
        ranges = [(1, bounds.opt[0], bounds.max[0])]
        ranges += [(rows, rows, rows) for rows in self.ladder]
        return [{spec.name: self._input_bounds(spec, rows) for spec in packed.inputs} for rows in ranges]

    def as_padded(self, manifest: Manifest) -> Manifest:
        """Give the plan's manifest the source's tensors, and a profile whose batch sizes count texts."""
        max_rows = _bounds_of(self.general).max[0]
        record = PackingRecord(
            row_length=self.row_length,
            max_rows=max_rows,
            ladder=self.ladder,
            inputs=manifest.inputs,
            outputs=manifest.outputs,
        )
        profile = {
            name: replace(bounds, min=(1, bounds.min[1]), max=(max_rows * _USUAL_TEXTS_IN_A_ROW, self.row_length))
            for name, bounds in self.general.items()
        }
        return replace(
            manifest, inputs=self.source.inputs, outputs=self.source.outputs, profiles=(profile,), packing=record
        )

    def _input_bounds(self, spec: TensorSpec, counts: tuple[int, int, int]) -> ShapeProfile:
        """Return an input's shapes for these min, opt and max row counts. `TOKENS` has an entry for each text."""
        width = spec.axes[1]
        assert isinstance(width, int)
        if spec.name == TOKENS:
            _, opt_rows, max_rows = counts
            max_per_row = max(1, self.row_length // _SHORTEST_MEAN_LENGTH)
            counts = (1, opt_rows * min(_USUAL_TEXTS_IN_A_ROW, max_per_row), max_rows * max_per_row)
        return ShapeProfile(spec.name, *((count, width) for count in counts))


def _bounds_of(profile: Profile) -> ShapeProfile:
    """Return the range that all the inputs of a padded encoder share."""
    return next(iter(profile.values()))


def _ladder(profiles: Sequence[Profile]) -> tuple[int, ...]:
    """Return the pinned batch sizes, or else a few up to the largest."""
    general, *pins = [_bounds_of(profile).max for profile in profiles]
    max_rows, length = general
    for rows, tokens in pins:
        if rows > max_rows or tokens != length:
            raise InputError(
                f"With --pack, a pin is up to {max_rows} rows of {length} tokens, and one is {rows} rows of {tokens}.",
                "Pin only the batch, up to --max-batch. Or drop --pin, since a packed engine has a ladder of its own.",
            )
    counts = {rows for rows, _ in pins} or _default_steps(max_rows)
    return tuple(sorted(counts)) if max_rows > 1 else ()


def _default_steps(max_rows: int) -> set[int]:
    steps = list(_FIRST_STEPS)
    while steps[-1] < max_rows:
        steps.append(2 * steps[-1])
    return {min(step, max_rows) for step in steps}
