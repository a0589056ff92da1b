"""Reads samples as a command would."""

import numpy as np

from modelgym_cli import DataOptions
from modelgym_cli.graph.source import Source


def read(model, data, fit=None, limit=None, **options):
    """Return every batch that the data gives for this model, joined into one."""
    feeds = list(Source.open(model).reader(DataOptions(**options), fit).read(data, limit))
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
