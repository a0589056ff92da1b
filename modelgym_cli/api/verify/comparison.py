"""Runs every stage on every case."""

import logging
from collections.abc import Callable, Iterable

import numpy as np

from modelgym_cli import progress
from modelgym_cli.api.verify.cases import Case
from modelgym_cli.api.verify.expectation import Expectation
from modelgym_cli.api.verify.invariants import invariants_of, without_padding
from modelgym_cli.api.verify.stages import Stage
from modelgym_cli.api.verify.ties import rankings
from modelgym_cli.api.verify.under_test import ModelUnderTest
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.errors import InputError
from modelgym_cli.graph.precision.probes import exposed
from modelgym_cli.graph.source import Source
from modelgym_cli.metrics.tensor_error import Tolerance
from modelgym_cli.settings.precision import Precision
from modelgym_cli.tensors.feeds import Feed

_log = logging.getLogger(__name__)

# A plain run, the one that records a CUDA graph, and two replays of it.
_RUNS_PER_CASE = 4
_CASES_WITH_INVARIANTS = 2


class Comparison:
    def __init__(
        self,
        source: Source,
        expectation: Expectation,
        subject: ModelUnderTest | None,
        pytorch: Callable[[Feed], Feed] | None,
        tolerance: Tolerance | None,
        seed: int,
        keep_outputs: bool,
    ) -> None:
        self._signature, self._expectation, self._subject, self._pytorch = (
            source.signature,
            expectation,
            subject,
            pytorch,
        )
        self._seed = seed
        self._rankings = rankings(source.model)
        with exposed(source.model, (ranking.scores for ranking in self._rankings.values())):
            self._source = CpuModel.exact(source.model)
        descriptions = {
            "source": "the ONNX file against PyTorch",
            "graph": f"the {expectation.precision} graph, simulated on the CPU",
            "engine" if subject is None or subject.is_engine else "onnx": subject.description if subject else "",
            "repeats": "the engine against itself, on the same input",
            "rows": "the engine against itself, with every row the same",
            "padding": "the engine against itself, with other values under the padding",
        }
        self.stages = {
            name: Stage(name, text, tolerance, keep_outputs)
            for name, text in descriptions.items()
            if name != "graph" or expectation.simulated
        }
        self.cases = self.samples = 0
        self.notes: list[str] = []
        self.reference_gave_nan = False
        self._invariants_left = _CASES_WITH_INVARIANTS

    def run(self, cases: Iterable[Case], total: int | None) -> None:
        with progress.task("Comparing outputs", total) as advance:
            for case in cases:
                self._run_case(case)
                advance(1)

    def _run_case(self, case: Case) -> None:
        try:
            reference = self._source.run(case.feed)
        except InputError as error:
            if not case.optional:
                raise
            _log.debug("%s", error.message)
            self.notes.append(f"Skipped {case.name}: the source model does not take that shape.")
            return
        expected = {spec.name: reference[spec.name] for spec in self._signature.outputs}
        if any(array.dtype.kind == "f" and np.isnan(array).any() for array in expected.values()):
            self.reference_gave_nan = True
        if self._pytorch:
            self.stages["source"].add(case, self._pytorch(case.feed), expected)
        if simulated := self._expectation.simulated:
            self._compare("graph", case, reference, expected, simulated.run(case.feed))
        if subject := self._subject:
            actual = subject.run(case.feed)
            self._compare("engine" if subject.is_engine else "onnx", case, reference, expected, actual)
            if subject.is_engine:
                self._check_against_itself(subject, case, expected, actual)
        self.cases, self.samples = self.cases + 1, self.samples + (case.batch or 1)

    def _compare(self, stage: str, case: Case, reference: Feed, expected: Feed, actual: Feed) -> None:
        closeness, actual = self._expectation.limits.noise, dict(actual)
        for name, ranking in self._rankings.items():
            scores = reference[ranking.scores.name or ""]
            actual[name] = ranking.forgive_ties(scores, expected[name], actual[name], closeness)
        mask = self._signature.padding_mask
        # Calibration leaves padding out, so 8-bit ranges do not cover what is computed there.
        if mask and Precision(self._expectation.precision).is_quantized:
            real = case.feed[mask.name] != 0
            expected, actual = ({n: without_padding(a, real) for n, a in each.items()} for each in (expected, actual))
        self.stages[stage].add(case, expected, actual)

    def _check_against_itself(self, subject: ModelUnderTest, case: Case, expected: Feed, first: Feed) -> None:
        # An output that is NaN has failed already, and would only fail again here.
        sound = {name: first[name] for name in expected if not np.isnan(first[name]).any()}
        for number in range(2, _RUNS_PER_CASE + 1):
            again = subject.run(case.feed)
            if number == _RUNS_PER_CASE or not all(np.array_equal(again[name], sound[name]) for name in sound):
                self.stages["repeats"].add(case, sound, again)
        invariants = list(invariants_of(case, self._signature, self._seed)) if self._invariants_left else []
        self._invariants_left -= bool(invariants)
        for invariant in invariants:
            feed = invariant.case.feed
            try:
                reference = self._source.run(feed)
            except InputError:
                continue
            held = invariant.held((expected, reference), (first, subject.run(feed)))
            # The first case is kept as the evidence, since checking it again makes the changed one too.
            self.stages[invariant.stage].add(Case(invariant.case.name, case.feed, case.batch), *held)
