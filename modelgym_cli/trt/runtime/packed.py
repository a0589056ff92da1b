"""Runs padded texts on a packed plan, and does the host's share of the work while the GPU is busy."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing

from modelgym_cli.tensors.feeds import Feed, profile_shapes
from modelgym_cli.tensors.packing import PackedRun, Packing
from modelgym_cli.tensors.profiles import Profile, best_profile
from modelgym_cli.tensors.signature import TensorSpec
from modelgym_cli.trt.cuda import Device
from modelgym_cli.trt.runtime.context import Context
from modelgym_cli.trt.runtime.context_pool import ContextPool


class PackedPipeline:
    """Takes the runs that a batch needs through an engine's contexts. Its caller has sole use of the engine."""

    def __init__(
        self,
        *,
        pool: ContextPool,
        device: Device,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        profiles: Sequence[Profile],
    ) -> None:
        self.packing = Packing(inputs, outputs, profiles)
        self._pool = pool
        self._device = device
        self._inputs = inputs
        self._profiles = profiles

    def run(self, feed: Feed, poison: bool) -> Feed:
        """Return the padded results of any number of texts."""
        results = self._run(feed, poison)
        # A second run would hide the NaN of an output that was left unwritten.
        if not poison:
            self.packing.rerun_non_finite(feed, results, self._run)
        return results

    def _run(self, feed: Feed, poison: bool = False) -> Feed:
        """Take the texts through the engine. While one run is on the GPU, the last is unpacked and the next is packed.

        Only one run is ever in flight, since the next may need the same context and so the same pinned buffers.
        """
        results: Feed = {}
        runs = self.packing.runs(feed)
        current = next(runs)
        try:
            context = self._start(current, poison)
            for upcoming in runs:
                outputs = context.finish()
                context = self._start(upcoming, poison)
                self.packing.unpack(current, outputs, results)
                current = upcoming
        except BaseException:
            # The buffers of a run in flight must not be rewritten or freed by whatever comes next.
            self._device.synchronize()
            raise
        self.packing.unpack(current, context.finish_in_place(), results)
        return results

    def gpu_times(self, feed: Feed, repeats: int) -> list[float]:
        """Return the GPU milliseconds of each repeat, summed over the runs that the texts need."""
        times = []
        for run in self.packing.runs(feed):
            context = self._start(run, poison=False)
            context.finish()
            times.append(context.time(repeats))
        return [sum(parts) for parts in zip(*times, strict=True)]

    def layer_times(self, feed: Feed, repeats: int) -> dict[str, float]:
        """Return each layer's median milliseconds, summed over the runs that the texts need."""
        totals: dict[str, float] = defaultdict(float)
        for run in self.packing.runs(feed):
            shapes = profile_shapes(run.feed, self._inputs)
            with closing(self._pool.create(best_profile(self._profiles, shapes))) as context:
                context.set_shapes(run.feed, shapes)
                context.run(run.feed)
                for name, times in context.layer_times(repeats).items():
                    totals[name] += statistics.median(times)
        return dict(totals)

    def _start(self, run: PackedRun, poison: bool) -> Context:
        shapes = profile_shapes(run.feed, self._inputs)
        context = self._pool.take(shapes)
        context.set_shapes(run.feed, shapes)
        context.start(run.feed, poison)
        return context
