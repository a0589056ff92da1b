"""What a user can ask `bench` to time."""

from collections.abc import Iterable, Sequence

from modelgym_cli.errors import InputError, choices_hint, listing
from modelgym_cli.settings.shapes import LARGEST_SIZE

# 'torch' also brings 'torch-compile'.
BACKENDS = ("onnx", "trt", "torch")


def backend_names(backends: Iterable[str]) -> set[str]:
    """Return the names asked for. One string may hold several, with commas between them."""
    texts = [backends] if isinstance(backends, str) else backends
    names: set[str] = set()
    for text in texts:
        names.update(word.strip().lower() for word in text.split(","))
    if unknown := sorted(names - set(BACKENDS)):
        raise InputError(f"'{unknown[0]}' is not a back end.", choices_hint(unknown[0], BACKENDS, "Back ends"))
    return names


def check_batch_sizes(sizes: Sequence[int]) -> None:
    """Refuse a size that no model takes."""
    if not all(1 <= size <= LARGEST_SIZE for size in sizes):
        raise InputError(f"--batch-sizes is {listing(sizes)}.", "Give sizes of 1 or more.")
