"""What a user can ask of an export, as one value."""

from dataclasses import asdict, dataclass

from modelgym_cli.compat.python import StrEnum
from modelgym_cli.errors import InputError, choices_hint
from modelgym_cli.settings.dynamic_axes import DynamicAxes, dynamic_axis_flags
from modelgym_cli.settings.flags import flags_for

OLDEST_OPSET = 9


class Exporter(StrEnum):
    """Which of PyTorch's two exporters traces the model."""

    AUTO = "auto"
    """The first, and if that fails the second."""
    DYNAMO = "dynamo"
    TORCHSCRIPT = "torchscript"


def exporter_named(name: str | None) -> Exporter:
    """Return the exporter that `--exporter` names, in any letter case. None means 'auto'."""
    if name is not None and name.lower() not in list(Exporter):
        raise InputError(f"--exporter is '{name}'.", choices_hint(name, Exporter, "Exporters"))
    return Exporter((name or Exporter.AUTO).lower())


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """The settings of one export. Each field is named after its argument of `OnnxExporter.from_huggingface`."""

    task: str | None = None
    """Such as 'text-classification'. None means the task that the checkpoint was trained for."""
    component: str | None = None
    """The one tower to export: 'vision', 'text', 'audio', 'encoder', 'decoder' or a submodule's path."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    opset: int | None = None
    """Met exactly or refused. None means 17, or the next that can express the model."""
    seq_len: int | None = None
    """The fixed sequence length, or the one to build for. None means 128, if the model allows."""
    dynamic_batch: bool = True
    """Accept any batch size."""
    dynamic_seq: bool = True
    """Accept any sequence length."""
    dynamic_image_size: bool = False
    """Accept any height and width."""
    with_cache: bool = False
    """Give a decoder key and value inputs."""
    dynamic_axes: DynamicAxes | None = None
    """More axes that may vary, each as `INPUT:AXIS=NAME[:MIN:MAX[:MULTIPLE]]`."""
    exporter: str | None = None
    """'auto', 'dynamo' or 'torchscript'. None means 'auto'."""

    def to_flags(self) -> list[str]:
        """Return the flags of `mgym export` that give these settings."""
        values = asdict(self)
        for on_by_default in ("dynamic_batch", "dynamic_seq"):
            values[f"no_{on_by_default}"] = not values.pop(on_by_default)
        values["dynamic_axis"] = dynamic_axis_flags(values.pop("dynamic_axes"))
        return flags_for(values)
