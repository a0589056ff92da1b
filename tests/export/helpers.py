"""A module for any function, and short views of a graph's inputs and outputs."""

from torch import nn


class Forward(nn.Module):
    """Calls a function on its one input."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def shapes(specs):
    """Return each tensor's shape by name, from a result's inputs or outputs."""
    return {spec.name: spec.shape for spec in specs}


def names(specs):
    """Return the tensors' names, from the inputs or outputs that `--json` prints."""
    return [spec["name"] for spec in specs]
