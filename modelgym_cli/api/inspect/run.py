"""`inspect_file`. Each kind's code is loaded only when needed, since loading is most of what this costs."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import StrPath, is_plan, read_head, refuse_wrong_file_type
from modelgym_cli.formats.tables.reading import looks_like_table
from modelgym_cli.settings.engine import EngineOptions

if TYPE_CHECKING:
    from modelgym_cli.api.inspect.engines import EngineInfo
    from modelgym_cli.api.inspect.models import OnnxInfo
    from modelgym_cli.api.inspect.tables import TableInfo


def inspect_file(
    path: StrPath,
    *,
    layers: bool = False,
    model: StrPath | None = None,
    sdk: str | None = None,
    device: int = 0,
    plugins: Sequence[StrPath] = (),
    allow_host_code: bool = False,
) -> "OnnxInfo | EngineInfo | TableInfo":
    """Describe an ONNX model, an engine or a calibration table, which are told apart by their content.

    Args:
        path: The file.
        layers: Also list a model's nodes or an engine's layers.
        model: For a table, the ONNX file whose coverage to report.
        sdk: 'tensorrt', 'rtx' or 'auto'. None leaves the choice to MGYM_SDK.
        device: The index of the GPU that an engine is loaded on.
        plugins: The plugin libraries that an engine needs.
        allow_host_code: Run native code that an engine embeds.
    """
    path = Path(path)
    head = read_head(path, "file")
    is_engine = is_plan(path)
    if path.suffix == ".json" and is_plan(engine := path.with_suffix("")):
        raise InputError(f"{path} is an engine's manifest.", f"Name the engine, {engine}, to see what both hold.")
    if not is_engine and looks_like_table(head):
        from modelgym_cli.api.inspect.tables import inspect_table

        refuse_wrong_file_type(path, head, "a model, an engine or a table")
        return inspect_table(path, model)
    if model is not None:
        raise InputError(f"--model goes with a calibration table, and {path} is none.", "Drop --model.")
    if is_engine:
        from modelgym_cli.api.inspect.engines import inspect_engine

        options = EngineOptions(sdk=sdk, device=device, plugins=tuple(plugins), allow_host_code=allow_host_code)
        return inspect_engine(path, options, list_layers=layers)
    from modelgym_cli.api.inspect.models import inspect_model

    return inspect_model(path, layers, sdk)
