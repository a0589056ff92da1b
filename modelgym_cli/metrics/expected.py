"""What the source model gave on one input, with what its graph shows about each output."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from modelgym_cli.compat.python import StrEnum
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.padding import without_padding


class OutputKind(StrEnum):
    """What a user does with an output, which decides the answers that are read from it."""

    VALUES = "values"
    """Numbers that are used as they are."""
    EMBEDDING = "embedding"
    """A vector for each sample, which is compared with others by cosine."""
    CLASSES = "classes"
    """Scores, of which the largest is the answer."""
    SCORE = "score"
    """One number for each sample, by which samples are ranked."""
    DETECTIONS = "detections"
    """Boxes, with their scores in the same tensor or in another."""
    DISCRETE = "discrete"
    """Integers or booleans."""


@dataclass(frozen=True, kw_only=True)
class Part:
    """The values of an output that come from one tensor and have one scale, such as a detector's boxes."""

    name: str = ""
    """The node that computes them."""
    where: Array | None = None
    """A mask of the output's shape. None stands for the whole output."""
    is_probability: bool = False
    """Whether they are a Sigmoid's, so that one near zero means "no" whatever its exact size."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How the graph's last nodes put an output together."""

    parts: tuple[Part, ...] = (Part(),)
    offset: Array | None = None
    """The constant that was added last, in the output's shape. It says nothing about the input."""


@dataclass(frozen=True, kw_only=True)
class Role:
    """What the graph and its names show about an output, on any input."""

    kind: OutputKind = OutputKind.VALUES
    is_softmax: bool = False
    is_hidden_state: bool = False
    """Whether the last axis runs over a recurrent layer's hidden units."""
    scores_output: str | None = None
    """For boxes, the other output that holds their scores, if there is one."""
    scores_axis: int | None = None
    """For boxes with their scores in one tensor, the axis that runs over the coordinates and the scores."""
    scores_at: tuple[int, ...] = ()
    """The scores' positions on that axis."""


@dataclass(frozen=True, kw_only=True)
class Expected:
    """The right result of one run."""

    outputs: Feed
    roles: Mapping[str, Role] = field(default_factory=dict)
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    batch: int | None = None
    """The number of samples, if the inputs have a batch axis."""
    mask: Array | None = None
    """The padding mask, if the model has one."""
    unsettled: Feed | None = None
    """The source's own result, if `outputs` took the other side of any decision that lay at its boundary."""

    def layout(self, output: str) -> Layout:
        """Return an output's layout, which is one plain part if nothing is known of it."""
        return self.layouts.get(output, Layout())


def ignoring_padding(expected: Expected, actual: Feed) -> tuple[Expected, Feed]:
    """Return both sides with the padded positions of each per-token output set to zero."""
    mask = expected.mask
    if mask is None:
        return expected, actual

    def cleared(outputs: Feed) -> Feed:
        return {name: without_padding(array, mask) for name, array in outputs.items()}

    unsettled = cleared(expected.unsettled) if expected.unsettled else None
    return replace(expected, outputs=cleared(expected.outputs), unsettled=unsettled), cleared(actual)
