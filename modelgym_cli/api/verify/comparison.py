"""Runs every stage on every case, and tallies the errors. Judging them comes afterwards."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from modelgym_cli import progress
from modelgym_cli.api.verify.cases import Case, Cases
from modelgym_cli.api.verify.dequantization import DequantizationCheck
from modelgym_cli.api.verify.expectation import Expectation
from modelgym_cli.api.verify.invariants import invariants_of
from modelgym_cli.api.verify.neighbours import (
    counts_by_step,
    in_other_company,
    repeated,
    short_texts,
    with_other_neighbours,
)
from modelgym_cli.api.verify.noise import NoiseCheck
from modelgym_cli.api.verify.pixels import NormalizationCheck
from modelgym_cli.api.verify.request import VerifyRequest
from modelgym_cli.api.verify.results import StageName
from modelgym_cli.api.verify.stages import Stage
from modelgym_cli.api.verify.under_test import ModelUnderTest
from modelgym_cli.cpu.reference import Reference
from modelgym_cli.errors import InputError
from modelgym_cli.graph.repair.rounding import computes_in_integers
from modelgym_cli.graph.source import Source
from modelgym_cli.metrics.expected import Expected, ignoring_padding
from modelgym_cli.metrics.scorecard import Criteria
from modelgym_cli.settings.precision import Precision
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.packing import packing_of
from modelgym_cli.tensors.runner import Runner

_log = logging.getLogger(__name__)

# After the first, plain run: the one that records a CUDA graph, and two replays of that graph.
_REPEATS = 3
# An invariant is a change to the inputs that must not change the result, such as other values under the padding.
# Each costs another run of the source on the CPU, and its faults do not depend on the shape.
_CASES_WITH_INVARIANTS = 2


class Comparison:
    """Holds a tally for each stage, and adds each case to all of them."""

    def __init__(
        self,
        request: VerifyRequest,
        source: Source,
        expectation: Expectation,
        under_test: ModelUnderTest | None,
        pytorch: Runner | None,
    ) -> None:
        self._signature = source.signature
        self._expectation = expectation
        self._under_test = under_test
        self._pytorch = pytorch
        self._seed = request.seed
        self._invariant_cases_left = _CASES_WITH_INVARIANTS
        self._packing = packing_of(under_test.runner if under_test else expectation.simulation)
        """The layout of what is under test, if that is packed."""

        built, intended = expectation.built_io.image, expectation.io.image
        self._normalization = NormalizationCheck(built, intended) if built and intended else None
        self._reference = Reference(source, expectation.tolerances.noise, request.budget)
        self._dequantization = DequantizationCheck(source, request.seed) if computes_in_integers(source.model) else None
        self._randomness = NoiseCheck(source, request.seed, draws_its_own=self.engine_ran or pytorch is not None)
        self.criteria = Criteria(tolerances=expectation.tolerances, budget=request.budget, allclose=request.tolerance)
        self.stages = {
            name: Stage(name, description, self.criteria, keep_outputs=request.save_failure is not None)
            for name, description in self._describe_stages().items()
        }
        if stage := self.stages.get(StageName.DEQUANTIZATION):
            stage.baseline = Stage(stage.name, "the file's rounding", self.criteria, keep_outputs=False)
        self.case_count = 0
        self.sample_count = 0
        self.notes = self._randomness.notes()
        self.reference_gave_nan = False

    @property
    def engine_ran(self) -> bool:
        return self._under_test is not None and self._under_test.is_engine

    def _describe_stages(self) -> dict[StageName, str]:
        stages = {}
        if self._pytorch:
            stages[StageName.SOURCE] = "the ONNX file against PyTorch"
        if self._normalization:
            stages[StageName.NORMALIZATION] = "the graph's normalization of uint8 pixels, against the source's"
        if self._dequantization:
            stages[StageName.DEQUANTIZATION] = "the model with float activations, against the file with 8-bit ones"
        if self._expectation.simulation:
            stages[StageName.GRAPH] = f"the {self._expectation.precision} graph, simulated on the CPU"
        if self._under_test and self._under_test.is_engine:
            stages[StageName.ENGINE] = self._under_test.description
            stages[StageName.REPEATS] = "the engine against itself, on the same input"
            stages[StageName.ROWS] = "the engine against itself, with every row the same"
            stages[StageName.PADDING] = "the engine against itself, with other values under the padding"
        elif self._under_test:
            stages[StageName.ONNX] = self._under_test.description
        if self._packing:
            subject = "the engine against itself" if self._under_test else "the graph against itself"
            stages[StageName.NEIGHBOURS] = f"{subject}, with other tokens in the texts that share a row"
            stages[StageName.COMPANY] = f"{subject}, with each text alone or among other texts"
        return stages

    def run(self, cases: Cases) -> None:
        """Add every case to the tallies."""
        with progress.task("Comparing outputs", cases.count_samples()) as advance:
            for case in cases:
                self._run_case(case)
                advance(case.batch or 1)
        if self._dequantization:
            self.notes += self._dequantization.notes()

    def _run_case(self, case: Case) -> None:
        expected = self._run_reference(case)
        if expected is None:
            return
        if self._pytorch:
            # In this stage PyTorch is the reference, and the ONNX file is under test.
            from_pytorch = _as_reference(expected, self._pytorch.run(case.feed))
            self.stages[StageName.SOURCE].add(case, from_pytorch, expected.outputs)
        if self._normalization:
            self.stages[StageName.NORMALIZATION].add(case, *self._normalization.compare(case.feed))
        self._check_dequantization(case, expected)
        if simulation := self._expectation.simulation:
            self._compare(StageName.GRAPH, case, expected, simulation.run(case.feed))
            if not self._under_test:
                self._check_packing(simulation.run, case, expected)
        if self._under_test and self._under_test.is_engine:
            actual = self._under_test.run(case.feed)
            self._compare(StageName.ENGINE, case, expected, actual)
            self._check_repeats(self._under_test, case, expected, actual)
            self._check_invariants(self._under_test, case, expected, actual)
            self._check_packing(self._under_test.run, case, expected)
            self._check_unpadded(self._under_test, case, expected, actual)
        elif self._under_test:
            self._compare(StageName.ONNX, case, expected, self._under_test.run(case.feed))
        self.case_count += 1
        self.sample_count += case.batch or 1

    def _run_reference(self, case: Case) -> Expected | None:
        """Return the source's result, or None if it does not take a shape that mgym chose."""
        try:
            expected = self._reference.run(case.feed)
        except InputError as error:
            if not case.optional:
                raise
            _log.debug("%s", error.message)
            self.notes.append(f"Skipped {case.name}: the source model does not take that shape.")
            return None
        self._randomness.refuse_noisy_outputs(case.feed, expected.outputs)
        if any(array.dtype.kind == "f" and np.isnan(array).any() for array in expected.outputs.values()):
            self.reference_gave_nan = True
        return expected

    def _compare(self, stage: StageName, case: Case, expected: Expected, actual: Feed) -> None:
        """Add a run to a stage. Where the source decided by a near tie, either outcome counts as right."""
        expected = self._reference.settle(case.feed, expected, actual)
        # Calibration leaves padding out, so 8-bit ranges do not cover what is computed there. Packing computes
        # nothing there at all.
        if Precision(self._expectation.precision).is_quantized or self._packing:
            expected, actual = ignoring_padding(expected, actual)
        self.stages[stage].add(case, expected, actual)

    def _check_dequantization(self, case: Case, expected: Expected) -> None:
        if not self._dequantization:
            return
        stage = self.stages[StageName.DEQUANTIZATION]
        assert stage.baseline is not None
        against_file, rounding_pairs = self._dequantization.compare(case.feed, expected)
        stage.add(case, *against_file)
        for pair in rounding_pairs:
            stage.baseline.add(case, *pair)

    def _check_repeats(self, engine: ModelUnderTest, case: Case, expected: Expected, first_run: Feed) -> None:
        """Run the same inputs again, and compare the engine with its first run."""
        # An output with NaN in it has failed already, and would only fail again here.
        first = {name: first_run[name] for name in expected.outputs if not np.isnan(first_run[name]).any()}
        for number in range(1, _REPEATS + 1):
            again = engine.run(case.feed)
            is_equal = all(np.array_equal(again[name], first[name]) for name in first)
            # Identical runs all have an error of 0, so only the last of them is tallied.
            if not is_equal or number == _REPEATS:
                self.stages[StageName.REPEATS].add(case, _as_reference(expected, first), again)

    def _check_unpadded(self, engine: ModelUnderTest, case: Case, expected: Expected, padded: Feed) -> None:
        """Check the general profile too, on a case that the engine may have padded up to a pinned shape."""
        unpadded = engine.unpadded()
        if unpadded is None:
            return
        case = replace(case, name=f"{case.name}, not padded")
        actual = unpadded.run(case.feed)
        # An equal result has been counted already.
        if not all(np.array_equal(actual[name], padded[name]) for name in actual):
            self._compare(StageName.ENGINE, case, expected, actual)
            self._check_repeats(unpadded, case, expected, actual)

    def _check_invariants(self, engine: ModelUnderTest, case: Case, expected: Expected, actual: Feed) -> None:
        # A packed engine is never shown the padding, and its rows are not the batch's. It has stages of its own.
        if self._packing or not self._invariant_cases_left:
            return
        invariants = list(invariants_of(case, self._signature, self._seed))
        if invariants:
            self._invariant_cases_left -= 1
        for invariant in invariants:
            try:
                reference_after = self._reference.run(invariant.changed_feed)
            except InputError:
                continue
            before, after = invariant.parts_to_compare(
                reference_before=expected.outputs,
                reference_after=reference_after.outputs,
                engine_before=actual,
                engine_after=engine.run(invariant.changed_feed),
            )
            # --save-failure gets the unchanged inputs, since verifying them makes the changed ones again.
            changed = replace(case, name=f"{case.name}, {invariant.change}")
            self.stages[invariant.stage].add(changed, _as_reference(expected, before), after)

    def _check_packing(self, run: Callable[[Feed], Feed], case: Case, expected: Expected) -> None:
        """Check that a text's result does not depend on the other texts that are packed with it."""
        if not self._packing or not self._invariant_cases_left:
            return
        self._invariant_cases_left -= 1
        mask = self._packing.mask
        texts = short_texts(case.feed, self._packing)
        # Rounding may flip an integer, and an output with NaN in it has failed already.
        before = {
            name: array
            for name, array in run(texts).items()
            if name in expected.outputs and array.dtype.kind == "f" and np.isfinite(array).all()
        }
        together = Expected(outputs=before, batch=len(texts[mask]))
        self.stages[StageName.NEIGHBOURS].add(
            replace(case, name=f"{case.name}, cut short, other neighbours"),
            together,
            with_other_neighbours(run, texts, mask, self._signature, self._seed),
        )
        self.stages[StageName.COMPANY].add(
            replace(case, name=f"{case.name}, cut short, other company"), together, in_other_company(run, texts)
        )
        # Each step of the ladder has kernels of its own, which the cases may never reach.
        for rows, count in counts_by_step(texts, self._packing).items():
            self.stages[StageName.COMPANY].add(
                replace(case, name=f"{case.name}, cut short, repeated to fill {rows} rows"),
                Expected(outputs=repeated(before, count), batch=count),
                run(repeated(texts, count)),
            )


def _as_reference(expected: Expected, outputs: Feed) -> Expected:
    """Make `outputs` the reference, with `expected`'s layouts. Only values are then compared, and not predictions."""
    judged = {name: outputs[name] for name in expected.outputs if name in outputs}
    layouts = {
        name: expected.layout(name) for name, array in judged.items() if array.shape == expected.outputs[name].shape
    }
    return Expected(outputs=judged, layouts=layouts, batch=expected.batch)
