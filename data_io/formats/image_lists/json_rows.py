"""Reads JSON as a table of images: an object for each image, in a list or on a line of its own."""

from collections.abc import Iterator, Mapping
from typing import Any

from data_io.base.errors import UserError
from data_io.base.text import clean_name
from data_io.delimited.rows import refuse_row
from data_io.storage.text_files import read_json, read_json_lines

EXTENSIONS = (".json", ".jsonl", ".ndjson")
_CREATE_ML_COLUMNS = ("label", "x_center", "y_center", "w", "h")
_HUGGING_FACE_LABEL_KEYS = ("category", "categories", "label")  # In order of preference.


def read_rows(path: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each row's place in the file, and its cells by key. Each box gets a row of its own.

    Raises:
        UserError: If the file is not valid JSON, or is nested in an unknown way.
    """
    entries = (
        _read_list(path) if path.lower().endswith(".json") else read_json_lines(path, refuse_row)
    )
    for where, entry in entries:
        try:
            for row in _flatten(entry):
                yield where, {key: _as_cell(key, value) for key, value in row.items()}
        except (AttributeError, LookupError, TypeError, ValueError):
            raise UserError(
                f"{where} is nested in a way that is not read. Export the annotations as COCO, or "
                "as a table with the columns path and label."
            ) from None


def _read_list(path: str) -> Iterator[tuple[str, Any]]:
    entries = read_json(path)
    if not isinstance(entries, list):
        raise UserError(f"{path} is not a list with an object for each image.")
    for position, entry in enumerate(entries, 1):
        yield f"{path}, entry {position}", entry


def _flatten(entry: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns an image's rows. Only known nestings are read: others may give boxes in percent."""
    image = {key: value for key, value in entry.items() if key not in ("annotations", "objects")}
    if "annotations" in entry:
        return [image | box for box in _create_ml_boxes(entry["annotations"])]
    if objects := entry.get("objects"):
        return [image | box for box in _hugging_face_boxes(objects)]
    return [image]


def _create_ml_boxes(annotations: Any) -> list[dict[str, Any]]:
    boxes = []
    for annotation in annotations:
        box = annotation["coordinates"]
        values = (annotation["label"], box["x"], box["y"], box["width"], box["height"])
        boxes.append(dict(zip(_CREATE_ML_COLUMNS, values, strict=True)))
    return boxes or [dict.fromkeys(_CREATE_ML_COLUMNS)]  # An image without objects gets a row too.


def _hugging_face_boxes(objects: Any) -> list[dict[str, Any]]:
    label_key = next((key for key in _HUGGING_FACE_LABEL_KEYS if key in objects), "category")
    pairs = zip(objects["bbox"], objects[label_key], strict=True)
    boxes = [{"bbox": box, "label": label} for box, label in pairs]
    return boxes or [{"bbox": None, "label": None}]


def _as_cell(key: str, value: object) -> str:
    """Returns a value as a CSV file would hold it. A list of one stands for its element.

    Raises:
        ValueError: If it is nested. Only `bbox` may be, as in [[x, y, width, height]].
    """
    if isinstance(value, dict):
        raise ValueError(f"{key} is an object")
    if isinstance(value, list):
        if key != "bbox" and any(isinstance(element, dict | list) for element in value):
            raise ValueError(f"{key} is a nested list")
        if len(value) == 1:
            value = value[0]
    return "" if value is None else clean_name(str(value))
