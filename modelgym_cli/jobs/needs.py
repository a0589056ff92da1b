"""What a job needs in order to run on a cluster: its files, and a kind of node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from modelgym_cli.jobs.pools import Pool


@dataclass(frozen=True, kw_only=True)
class Needs:
    """The files that travel with a job, and where it may run."""

    inputs: Mapping[str, Sequence[Path]]
    """The files to send, by the argument that names them, as that is written in the job."""
    outputs: Sequence[str] = ()
    """The arguments that name an output. Every new file whose path starts as one does, less its suffix, comes back."""
    pool: Pool | None = None
    """The nodes that it must run on. None means any."""
    is_alone: bool = False
    """Whether it takes a whole node, as a timing must."""
