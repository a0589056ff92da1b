"""Reads COCO's JSON format for detection."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from modelgym_cli.data.labelled.sets import Example
from modelgym_cli.data.labelled.text_files import read_text
from modelgym_cli.errors import InputError, first_line, listing
from modelgym_cli.files.json_records import from_record
from modelgym_cli.files.mirror import as_here


class TrueBox(NamedTuple):
    """One labelled object. An image's label is a list of these."""

    category: str
    category_id: int
    box: tuple[float, float, float, float]
    """x1, y1, x2, y2, in pixels."""
    is_crowd: bool


@dataclass(frozen=True)
class _Image:
    id: int | str
    file_name: str


@dataclass(frozen=True)
class _Category:
    id: int
    name: str


@dataclass(frozen=True)
class _Annotation:
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: int | bool = 0


@dataclass(frozen=True)
class _Document:
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


def is_coco(path: Path) -> bool:
    """Return whether a JSON file has the key that holds COCO's boxes, without parsing it."""
    text = read_text(path)
    return text.startswith("{") and '"annotations"' in text and '"images"' in text


def read_coco(path: Path) -> list[Example]:
    """Return each image with its objects. An image that has none counts too, since boxes found in it are false."""
    text = read_text(path)
    try:
        document = from_record(json.loads(text), _Document)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not COCO's JSON: {first_line(error)}.",
            "It needs images, categories, and annotations with bbox.",
        ) from None
    if not document.annotations:
        raise InputError(
            f"{path} has no annotations.", "Give the file of a labelled split, such as the validation set."
        )
    names = {category.id: category.name for category in document.categories}
    objects: dict[int | str, list[TrueBox]] = {image.id: [] for image in document.images}
    for each in document.annotations:
        _check_listed(each.image_id, objects, "image_id", path)
        _check_listed(each.category_id, names, "category_id", path)
        x, y, width, height = each.bbox
        corners = (x, y, x + width, y + height)
        objects[each.image_id].append(TrueBox(names[each.category_id], each.category_id, corners, bool(each.iscrowd)))
    files = [as_here(Path(image.file_name.replace("\\", "/"))) for image in document.images]
    folder = _image_folder(path, files[0])
    return [
        Example(folder / file, objects[image.id], f"{path}, {file}")
        for image, file in zip(document.images, files, strict=True)
    ]


def _check_listed(key: object, listed: Mapping[Any, object], what: str, path: Path) -> None:
    if key not in listed:
        raise InputError(f"An annotation in {path} has the {what} {key}, which the file does not list.", "Remove it.")


def _image_folder(path: Path, first_image: Path) -> Path:
    """Find the images where COCO itself, CVAT, FiftyOne and Roboflow put them."""
    split = path.stem.removeprefix("instances_")
    roots = (path.parent, path.absolute().parent.parent)
    folders = [root / inner for root in roots for inner in ("", split, f"images/{split}", "images", "data")]
    for folder in folders:
        if (folder / first_image).is_file():
            return folder
    raise InputError(
        f"{path} lists {first_image}, which was not found.", f"Put the images in one of: {listing(folders)}."
    )
