"""The gate on labelled data, as a search applies it to its candidates."""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from modelgym_cli.compat.python import Self
from modelgym_cli.data.labelled.reading import files_named_by
from modelgym_cli.errors import InputError
from modelgym_cli.files.digests import digest_of
from modelgym_cli.files.inputs import StrPath, sha256_of
from modelgym_cli.jobs.job import Job
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.settings.data import DataOptions, DataSource, data_files
from modelgym_cli.settings.gate import Gate


@dataclass(frozen=True, kw_only=True)
class LabelledCheck:
    """A gate, with the data that it is judged on."""

    gate: Gate
    data: Path
    reading: DataOptions
    digest: str
    """A hash of the data and of a user's metric, so that no score from other files is reused."""

    @classmethod
    def asked_for(
        cls, gate: Gate, eval_data: StrPath | None, data: DataSource | None, reading: DataOptions
    ) -> Self | None:
        """Return the check that these arguments of `tune` ask for, if any."""
        if gate.max_drop is None:
            if gate != Gate() or eval_data:
                raise InputError(
                    "--eval-data, --metric and --label-column have no effect without --max-drop.",
                    "Add it, as --max-drop 0.005.",
                )
            return None
        given = eval_data or data
        if not isinstance(given, str | os.PathLike):
            raise InputError("--max-drop needs labelled data.", "Give its path as --data, or as --eval-data.")
        path = Path(given).absolute()
        if not path.exists():
            raise InputError(f"The labelled data {given} does not exist.", "Give a file or a folder.")
        files = sorted(filter(Path.is_file, data_files(path)))
        # A file's place counts, since a class folder is a label.
        places = [str(file.relative_to(path)) for file in files]
        files += [named for file in files for named in files_named_by(file, reading.column)]
        if gate.metric and ".py:" in gate.metric:
            file, _, function = gate.metric.rpartition(":")
            files.append(Path(file))
            gate = replace(gate, metric=f"{Path(file).absolute()}:{function}")
        digest = digest_of(places, sha256_of(filter(Path.is_file, files)))
        return cls(gate=gate, data=path, reading=reading, digest=digest)

    def job(self, model: Path, base: BuildSpec, engine: Path | None, stamp: str) -> Job:
        """Return the job that scores an engine, or with none the source."""
        arguments = {
            "model": str(model),
            "data": str(self.data),
            "engine": str(engine) if engine else None,
            "gate": asdict(self.gate),
            "spec": base.to_json(),
            "reading": asdict(self.reading),
        }
        return Job(step="score", arguments=arguments, depends_on=stamp + self.digest, is_retried=engine is None)


def drop_between(source: Mapping[str, Any], candidate: Mapping[str, Any]) -> float:
    """Return by how much the second of two `score` results is worse. It is NaN if that has no score."""
    if candidate["score"] is None:
        return math.nan
    loss = float(source["score"] - candidate["score"])
    return -loss if source["lower_is_better"] else loss
