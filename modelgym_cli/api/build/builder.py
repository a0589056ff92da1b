"""`TensorRTBuilder`, which turns keyword arguments into a `BuildSpec` and builds with it."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from modelgym_cli.api.build.plan import build_plan
from modelgym_cli.api.build.results import BuildResult
from modelgym_cli.api.build.run import PostBuildCheck, build_engine
from modelgym_cli.errors import InputError, choices_hint
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.budget import Budget
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.settings.builder import BuilderSettings
from modelgym_cli.settings.data import DataSource
from modelgym_cli.settings.edits import ModelEdits
from modelgym_cli.settings.io import IoSettings
from modelgym_cli.settings.precision import Precision, PrecisionSettings
from modelgym_cli.settings.shapes import ShapeProfile, ShapeSettings


class TensorRTBuilder:
    """Rewrites a graph to the precision asked for, and builds it with the installed SDK.

    Args:
        precision: A precision's name, or all the precision settings. The default is fp16, or the file's own types
            with `strongly_typed`.
        workspace_gb: The scratch memory that TensorRT may use, in GiB.
        profiles: The smallest, usual and largest shape of each input that needs its own range.
        shapes: The batch sizes, the sequence length, other axes' ranges and pinned shapes.
        settings: TensorRT's builder settings.
        meta: Notes of your own, which the manifest records.
        sdk: 'tensorrt', 'rtx' or 'auto'. The default is MGYM_SDK, or else 'auto'.
        device: The index of the GPU to build for.
        logger: A `logging.Logger` or a TensorRT logger, which receives TensorRT's messages.
        keywords: Any field of `PrecisionSettings`, `ShapeSettings` or `BuilderSettings`, which replaces that field,
            and `uint8_images=True`, `io_dtype='fp16'`, `cut_at=['boxes']` and `freeze={'use_cache_branch': True}`.
            `batch_size` sets all three batch sizes at once.
    """

    def __init__(
        self,
        precision: Precision | str | PrecisionSettings | None = None,
        workspace_gb: float | None = None,
        profiles: Iterable[ShapeProfile] | ShapeProfile = (),
        *,
        shapes: ShapeSettings | None = None,
        settings: BuilderSettings | None = None,
        meta: Mapping[str, object] | None = None,
        sdk: str | None = None,
        device: int = 0,
        logger: Any = None,
        **keywords: Any,
    ) -> None:
        keywords["workspace_gb"] = workspace_gb
        batch_size = keywords.pop("batch_size", None)
        if batch_size is not None:
            keywords.update(min_batch=batch_size, opt_batch=batch_size, max_batch=batch_size)
        _refuse_unknown(keywords)

        self.settings = replace(settings or BuilderSettings(), **_keywords_for(BuilderSettings, keywords))

        if not isinstance(precision, PrecisionSettings):
            default = Precision.NONE if self.settings.strongly_typed else Precision.FP16
            precision = PrecisionSettings(Precision(precision or default))
        self.precision = replace(precision, **_keywords_for(PrecisionSettings, keywords))

        if isinstance(profiles, ShapeProfile):
            profiles = [profiles]
        shapes = replace(shapes or ShapeSettings(), **_keywords_for(ShapeSettings, keywords))
        self.shapes = replace(shapes, profiles=(*shapes.profiles, *profiles))

        self.io = IoSettings(**_keywords_for(IoSettings, keywords))
        self.edits = ModelEdits(**_keywords_for(ModelEdits, keywords))
        self.meta = {str(key): str(value) for key, value in (meta or {}).items()}
        self.sdk = sdk
        self.device = device
        self.logger = logger

    @property
    def spec(self) -> BuildSpec:
        """The builder's settings, as one frozen value."""
        return BuildSpec(
            precision=self.precision,
            shapes=self.shapes,
            builder=self.settings,
            io=self.io,
            edits=self.edits,
            meta=self.meta,
            sdk=self.sdk,
            device=self.device,
        )

    def build(
        self,
        onnx_path: StrPath,
        engine_path: StrPath | None = None,
        *,
        save_onnx: StrPath | None = None,
        verify: bool = False,
        delete_onnx: bool = False,
        skip_unchanged: bool = False,
        verify_data: DataSource | None = None,
        no_engine: bool = False,
        budget: Budget | None = None,
    ) -> BuildResult:
        """Write the engine, and its manifest beside it.

        Args:
            onnx_path: The model.
            engine_path: Where to write the engine. The default is the model's path with the suffix `.engine`.
            save_onnx: Where to save the rewritten graph that TensorRT is given.
            verify: Run `verify` on the engine, and put its result in the build's.
            delete_onnx: Delete the model once the engine is written and, with `verify`, has passed.
            skip_unchanged: Keep an existing engine that was built from the same inputs.
            verify_data: Real samples for `verify`, in place of generated inputs.
            no_engine: Let `verify` check only the rewritten graph, which needs no GPU.
            budget: Limits for `verify`, in place of its defaults.
        """
        check = PostBuildCheck(data=verify_data, no_engine=no_engine, budget=budget or Budget())
        if not verify and (flags := check.given_flags()):
            raise InputError(f"{flags[0]} has no use without --verify.", "Add --verify, or drop the flag.")
        return build_engine(
            self.spec,
            onnx_path,
            engine_path,
            save_onnx=Path(save_onnx) if save_onnx else None,
            check=check if verify else None,
            delete_onnx=delete_onnx,
            skip_unchanged=skip_unchanged,
            logger=self.logger,
        )

    def build_plan(self, onnx_path: StrPath) -> bytes:
        """Return the plan in memory, for `Engine(plan)` or TensorRT's own runtime. No file is written.

        Args:
            onnx_path: The model.
        """
        plan, _ = build_plan(self.spec, Source.open(onnx_path).edited(self.edits), logger=self.logger)
        return bytes(plan)


def _refuse_unknown(keywords: Mapping[str, Any]) -> None:
    known: list[str] = []
    for group in (PrecisionSettings, ShapeSettings, BuilderSettings, IoSettings, ModelEdits):
        known += [field.name for field in fields(group)]
    for name in keywords:
        if name not in known:
            raise InputError(f"TensorRTBuilder has no setting '{name}'.", choices_hint(name, known, "Settings"))


def _keywords_for(group: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords that set a field of this dataclass."""
    return {field.name: keywords[field.name] for field in fields(group) if keywords.get(field.name) is not None}
