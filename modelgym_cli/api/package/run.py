"""`package`, the public function."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelgym_cli.api.package.plan import plan_model
from modelgym_cli.api.package.repository import CONFIG_FILE, add_version, keeps_config, write_config
from modelgym_cli.errors import InputError, choices_hint
from modelgym_cli.files.inputs import StrPath, is_onnx, sha256_of
from modelgym_cli.files.outputs import check_outputs, folder_lock
from modelgym_cli.formats.verify_record import last_verdict
from modelgym_cli.settings.serving import Serving
from modelgym_cli.trt.runtime.kernel_cache import cache_folder
from modelgym_cli.trt.runtime.plan import check_is_plan

_log = logging.getLogger(__name__)

_CONFIG_CHOICES = ("keep", "replace")
# Triton reads a repository from these stores.
_CLOUD_SCHEMES = ("s3:", "gs:", "as:")


@dataclass(frozen=True)
class PackageResult:
    """What `package` did."""

    folder: Path
    """The model's folder in the repository."""
    version: int
    """The version that holds the engine."""
    is_new: bool
    """False if the newest version already was this engine."""
    max_batch_size: int
    """The most rows in a request or a batch for this model, or 0 if Triton must not batch requests."""
    config_written: bool
    """False if an existing config.pbtxt was kept."""
    verified: bool | None = None
    """Whether the engine passed its last `verify`. It is None with no record of one, and for an ONNX file."""
    backend_config: tuple[str, ...] = ()
    """The arguments that tritonserver needs to load the plan."""
    inputs: tuple[str, ...] = ()
    """The names of the tensors that clients send."""
    outputs: tuple[str, ...] = ()
    """The names of those that they get."""
    optional_inputs: tuple[str, ...] = ()
    """The inputs that a client may leave out."""

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return {**vars(self), "folder": str(self.folder)}


def package(
    engine: StrPath,
    triton: StrPath,
    *,
    name: str | None = None,
    config: str | None = None,
    warmup: bool = False,
    cuda_graphs: bool = False,
    instances: int | None = None,
    raw: bool = False,
    max_batch: int | None = None,
    **options: Any,
) -> PackageResult:
    """Add an engine to a Triton model repository, as the next version of a model.

    Args:
        engine: The engine file. With `raw` it may be an ONNX file, which ONNX Runtime runs.
        triton: The repository's folder, which is made if it does not exist.
        name: The model's name. By default it is the engine file's, without the suffix.
        config: What to do with an existing config.pbtxt: 'keep' it, or 'replace' it and keep a copy. By default one
            that mgym wrote for the same interface stays, with any edits, and any other is an error. So is one that
            would stay and does not fit the model.
        warmup: Have Triton run the usual shapes before it calls the model ready.
        cuda_graphs: Have Triton capture a CUDA graph for each of those shapes.
        instances: How many copies of the model run at once on each GPU. The default is 1.
        raw: Serve a `Pipeline` in the Python backend, so that clients send texts or encoded images and get answers.
        max_batch: With `raw`, the most samples in a request or a batch. The default is 256.
        **options: With `raw`, what `Pipeline` takes, but for `source`.
    """
    path = Path(engine)
    if name is None:
        name = path.stem
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise InputError(f"'{name}' cannot name a Triton model.", "Give --name letters, digits, '.', '_' and '-'.")
    choice = None if config is None else config.lower()
    if choice is not None and choice not in _CONFIG_CHOICES:
        raise InputError(f"--config is '{config}'.", choices_hint(choice, _CONFIG_CHOICES, "The choices are"))
    serving = Serving(warmup=warmup, cuda_graphs=cuda_graphs, instances=instances, max_batch=max_batch)
    _refuse_unused(serving, options, raw=raw)
    is_engine = _is_engine(path, raw=raw)
    folder = Path(triton, name)
    check_outputs([folder / CONFIG_FILE], [path])
    if folder.parts[0] in _CLOUD_SCHEMES:
        _log.warning("mgym does not upload, so %s is a folder on this machine. Copy it to the bucket.", folder)
    if raw:
        # It loads the onnx package and the tokenizer, which a plan does without.
        from modelgym_cli.api.package.raw import raw_model

        model = raw_model(path, name, serving, options, is_engine=is_engine)
    else:
        model = plan_model(path, name, serving)
    verified = _check_verdict(path) if is_engine else None
    with folder_lock(folder):
        is_kept = keeps_config(folder / CONFIG_FILE, model, serving, choice)
        if not is_kept:
            write_config(folder / CONFIG_FILE, model, serving)
        version, is_new = add_version(folder, model)
    return PackageResult(
        folder=folder,
        version=version,
        is_new=is_new,
        max_batch_size=model.config.batching.max_size,
        config_written=not is_kept,
        verified=verified,
        backend_config=model.backend_config,
        inputs=tuple(spec.name for spec in model.config.inputs),
        outputs=tuple(spec.name for spec in model.config.outputs),
        optional_inputs=tuple(model.config.optional_inputs),
    )


def _refuse_unused(serving: Serving, options: dict[str, Any], *, raw: bool) -> None:
    if raw and serving.cuda_graphs:
        raise InputError(
            "--cuda-graphs is a setting of Triton's TensorRT backend, which --raw does not use.", "Drop it."
        )
    if not raw and (options or serving.max_batch):
        raise InputError(
            "Settings for texts, images, answers and loading, and --max-batch, are for --raw.",
            "Add --raw, or drop them. Without it, Triton runs the plan on the tensors that it is sent.",
        )


def _is_engine(path: Path, *, raw: bool) -> bool:
    if not is_onnx(path, "engine"):
        check_is_plan(path)
        return True
    if not raw:
        raise InputError(f"{path} looks like an ONNX model, not an engine.", f"Add --raw, or run: mgym build {path}")
    return False


def _check_verdict(engine: Path) -> bool | None:
    verdict = last_verdict(engine, sha256_of([engine]), cache_folder(True))
    if verdict is None:
        _log.warning("There is no record that %s ever passed a check. Run: mgym verify MODEL.onnx ENGINE", engine)
    elif not verdict:
        _log.warning("%s failed its last mgym verify, so its answers may be wrong.", engine)
    return verdict
