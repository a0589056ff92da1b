"""The files of one search, and how the winner leaves them."""

import hashlib
import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from modelgym_cli.compat.python import Self
from modelgym_cli.errors import ToolError
from modelgym_cli.formats.manifest import read_manifest, save_engine
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.tuning.workload import load_feeds, save_feeds


@dataclass(frozen=True, kw_only=True)
class Workspace:
    """A folder that holds the samples and the engines for one model, data, SDK and GPU."""

    folder: Path
    stamp: str
    """A hash that changes with any of those, so that no result from other inputs is reused."""

    @classmethod
    def inside(cls, work_dir: Path, facts: object) -> Self:
        """Return the workspace for a search that these JSON values describe."""
        stamp = _short_hash(facts)
        return cls(folder=work_dir / stamp, stamp=stamp)

    @property
    def calibration(self) -> Path:
        """The folder of the batches that calibrate."""
        return self.folder / "calibration"

    @property
    def checked(self) -> Path:
        """The folder of the batches on which accuracy and speed are measured."""
        return self.folder / "checked"

    @property
    def expected(self) -> Path:
        """The folder of the source model's outputs for the checked batches."""
        return self.folder / "expected"

    def engine_for(self, spec: BuildSpec) -> Path:
        """Return where the engine of this spec is built."""
        return self.folder / f"{_short_hash(spec.to_json())}.engine"

    def publish(self, spec: BuildSpec, onnx: Path, engine: Path, processor: Mapping[str, bytes]) -> str:
        """Copy the winner out to `engine` with its processor's files, and return the `mgym build` line for it.

        Its calibration samples are copied beside it, since the workspace may be removed.
        """
        built = self.engine_for(spec)
        manifest = read_manifest(built)
        if manifest is None:
            raise ToolError(f"The winner's engine {built} has changed since it was built.", "Remove it, and run again.")
        manifest = replace(manifest, source={**manifest.source, "path": str(onnx)})
        if spec.precision.calib_data is not None:
            samples = engine.with_name(f"{engine.stem}.calibration-{self.stamp[:8]}")
            save_feeds(samples, load_feeds(self.calibration))
            manifest = replace(manifest, settings={**manifest.settings, "calib_data": str(samples)})
            spec = replace(spec, precision=replace(spec.precision, calib_data=samples))
        save_engine(engine, memoryview(built.read_bytes()), manifest, processor)
        return shlex.join(["mgym", "build", str(onnx), *spec.to_flags(), "-o", str(engine)])


def _short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
