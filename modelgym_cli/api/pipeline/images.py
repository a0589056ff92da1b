"""Feeds images to a model, and decodes them on every core."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

from modelgym_cli.api.pipeline.decoders import Decoders
from modelgym_cli.api.pipeline.feeder import Feeder, Part, Window, split_problems
from modelgym_cli.api.pipeline.model import LoadedModel
from modelgym_cli.data.images import ImageReader, same_size_batches
from modelgym_cli.errors import InputError
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.tensors.batching import CPU_BATCH, fill_batch

_SMALLEST_WINDOW = 32
_MOST_CORES_FOR_THREADS = 4


class ImageFeeder(Feeder):
    """Takes paths, the bytes of image files, Pillow images and arrays of pixels."""

    workers = 4

    def __init__(
        self, model: LoadedModel, options: DataOptions, batch_size: int | None, cleanup: ExitStack, *, letterbox: bool
    ) -> None:
        super().__init__(model.runner)
        # An engine with uint8 images was built for speed, and resizing is then most of the time.
        is_uint8_engine = bool(model.runner.profiles) and model.signature.inputs[0].dtype == "uint8"
        self._reader = ImageReader(
            model.signature, options, model.processor, model.ranges(), letterbox=letterbox, crops_first=is_uint8_engine
        )
        rows = model.rows(batch_size, CPU_BATCH.max)
        if rows is None:
            raise InputError("The model's inputs share no batch axis, so images cannot fill them.", "Give a .npz file.")
        self._rows = rows
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        use_processes = bool(model.runner.profiles) and cores > _MOST_CORES_FOR_THREADS
        decoders = Decoders(self._reader.prepare, cores, use_processes=use_processes)
        self._decoders = cleanup.enter_context(closing(decoders))
        # ONNX Runtime on a CPU is far slower than decoding, so images that waited for it would only take memory.
        self.window_size = rows.max * (max(1, _SMALLEST_WINDOW // rows.max) if model.runner.profiles else 1)

    def prepare(self, samples: Sequence[Any]) -> Window:
        positions, images, problems = split_problems(self._decoders.prepare(samples))
        parts = []
        for rows in same_size_batches(images, self._rows.max):
            group = [images[row] for row in rows]
            feed = fill_batch(self._reader.stack(group), self._rows)
            parts.append(Part(positions=positions[rows], feed=feed, samples=group))
        return Window(size=len(samples), parts=parts, problems=problems)
