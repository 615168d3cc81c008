"""JSON that is a table of images: an object for each, in a list or on a line of its own."""

from collections.abc import Iterator, Mapping
from typing import Any

from data_io.base.errors import UserError
from data_io.base.text import clean, parse_json, too_deep
from data_io.storage.text_files import read_json, read_text

EXTENSIONS = (".json", ".jsonl", ".ndjson")
_NO_BOX = dict.fromkeys(("label", "x_center", "y_center", "w", "h"))


def read(path: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place and cells. An image with boxes has a row for each."""
    for where, entry in _entries(path):
        try:
            for row in _flat(entry):
                yield where, {key: _cell(key, value) for key, value in row.items()}
        except (AttributeError, LookupError, TypeError, ValueError):
            raise UserError(
                f"{where} is nested in a way that is not read. Export the annotations as COCO, or "
                "as a table with the columns path and label."
            ) from None


def _entries(path: str) -> Iterator[tuple[str, Any]]:
    if path.lower().endswith(".json"):
        if not isinstance(entries := read_json(path), list):
            raise UserError(f"{path} is not a list with an object for each image.")
        yield from ((f"{path}, entry {nth}", entry) for nth, entry in enumerate(entries, 1))
        return
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            yield from [(f"{path}, line {number}", parse_json(line))] if line.strip() else ()
        except RecursionError:
            raise too_deep(f"{path}, line {number}") from None
        except ValueError:
            raise UserError(f"{path}, line {number} is not one JSON object. Correct it.") from None


def _flat(entry: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Only nestings whose meaning is known. Others may give boxes in percent."""
    own = {key: x for key, x in entry.items() if key not in ("annotations", "objects")}
    if "annotations" in entry:  # Create ML.
        sides = (
            (x["label"], *map(x["coordinates"].__getitem__, ("x", "y", "width", "height")))
            for x in entry["annotations"]
        )
        return [own | dict(zip(_NO_BOX, box, strict=True)) for box in sides] or [own | _NO_BOX]
    if objects := entry.get("objects"):  # Hugging Face.
        labels = next(
            objects[key]
            for key in [*objects.keys() & {"category", "categories", "label"}, "category"]
        )
        pairs = list(zip(objects["bbox"], labels, strict=True)) or [(None, None)]
        return [own | {"bbox": box, "label": label} for box, label in pairs]
    return [own]


def _cell(key: str, value: object) -> str:
    if isinstance(value, dict) or (
        isinstance(value, list) and key != "bbox" and any(isinstance(x, dict | list) for x in value)
    ):
        raise ValueError
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    return "" if value is None else clean(str(value))
