"""Holds what the user asked of an export, beyond where to write it."""

from dataclasses import dataclass

# A program and its example inputs decide these for themselves.
HUGGING_FACE_OPTIONS = ("task", "revision", "component", "with_cache", "seq_len")


@dataclass(frozen=True, kw_only=True)
class ExportRequest:
    """The model to load, and the options that decide what it is traced on. See `OnnxExporter.from_huggingface`."""

    source: str
    """A Hub id, a model folder, a `.pt2` archive or `file.py:factory`."""
    task: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    component: str | None = None
    with_cache: bool = False
    dynamic_image_size: bool = False
    seq_len: int | None = None
    dynamic_seq: bool = True
    attention: str | None = "eager"
    """transformers' name for an implementation. Eager traces to the plain pattern that TensorRT fuses."""
