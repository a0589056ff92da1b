"""Deals with a model that draws random numbers: both sides get the same ones, or the check is refused."""

import shlex

import numpy as np

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.errors import InputError, listing
from modelgym_cli.graph.randomness import random_nodes, seed_random_nodes
from modelgym_cli.graph.source import Source
from modelgym_cli.tensors.feeds import Feed


class NoiseCheck:
    """Knows a source's random nodes, which have been given `seed`.

    Graphs on the CPU then draw the same numbers as the source. An engine or PyTorch `draws_its_own`, and can be checked
    only on outputs that the noise does not reach, such as those of inputs that scale it to zero.
    """

    def __init__(self, source: Source, seed: int, *, draws_its_own: bool) -> None:
        nodes = random_nodes(source.model)
        self._nodes = (
            listing(f"'{node.name or node.outputs[0].name}' ({node.op_type})" for node in nodes) if nodes else ""
        )
        self._with_other_noise = None
        if nodes and draws_its_own:
            model = source.clone().model
            seed_random_nodes(model, seed + 1)
            self._with_other_noise = CpuModel.exact(model)

    def notes(self) -> list[str]:
        """Return what the user should know, if the model has random nodes."""
        if not self._nodes:
            return []
        if self._with_other_noise:
            return [f"The model draws random numbers in {self._nodes}, which did not reach the outputs checked."]
        return [f"The model draws random numbers in {self._nodes}. Both sides were given the same ones."]

    def refuse_noisy_outputs(self, feed: Feed, expected: Feed) -> None:
        """Raise an error if other noise changes any of the source's outputs, since no result could then be wrong."""
        if self._with_other_noise is None:
            return
        again = self._with_other_noise.run(feed)
        noisy = [name for name, array in expected.items() if not np.array_equal(array, again[name], equal_nan=True)]
        if not noisy:
            return
        hint = (
            "Make the noise an input of the model, or give --data that scales it to zero. --no-engine checks the graph."
        )
        if len(noisy) < len(expected):
            hint += " To check the other outputs, add " + " ".join(
                f"--ignore-output {shlex.quote(name)}" for name in noisy
            )
        raise InputError(
            f"The model draws random numbers in {self._nodes}, which change {listing(noisy)}. "
            "An engine draws others, so the two cannot be compared.",
            hint,
        )
