"""Carries files between machines through Ray's object store, a piece at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

# Neither side holds more than a few pieces in its own memory. Ray moves what its store cannot hold to disk.
_PIECE_BYTES = 16 * 2**20


@dataclass(frozen=True, kw_only=True)
class Parcel:
    """The content of some files, end to end, so that many small ones share a piece."""

    sizes: Mapping[Path, int]
    """Each file's size, in order, by the path that it was packed under."""
    pieces: Sequence[Any]
    """Ray's references to the pieces."""

    def contents(self) -> Iterator[tuple[Path, Iterator[memoryview]]]:
        """Yield each file's path with its content, which must be read to its end before the next is asked for."""
        pieces = iter(self.pieces)
        left = memoryview(b"")

        def take(size: int) -> Iterator[memoryview]:
            nonlocal left
            while size:
                if not left:
                    left = memoryview(ray.get(next(pieces)))
                part, left = left[:size], left[size:]
                size -= len(part)
                yield part

        for path, size in self.sizes.items():
            yield path, take(size)

    def unpack(self, place_of: Callable[[Path], Path]) -> None:
        """Write each file to the place that `place_of` gives for its path."""
        for name, content in self.contents():
            path = place_of(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.writelines(content)


def pack(files: Iterable[tuple[Path, Path]]) -> Parcel:
    """Put files in the object store. Each is given as the path to know it by, and where it is on this machine."""
    sizes: dict[Path, int] = {}
    pieces = []
    piece = bytearray()
    for name, path in dict(files).items():
        sizes[name] = 0
        with path.open("rb") as file:
            while part := file.read(_PIECE_BYTES - len(piece)):
                sizes[name] += len(part)
                piece += part
                if len(piece) == _PIECE_BYTES:
                    pieces.append(ray.put(bytes(piece)))
                    piece.clear()
    if piece:
        pieces.append(ray.put(bytes(piece)))
    return Parcel(sizes=sizes, pieces=pieces)
