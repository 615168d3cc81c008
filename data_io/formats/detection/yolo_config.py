"""The files that describe YOLO data: Ultralytics' YAML, and Darknet's .data."""

import dataclasses
import os
import re
from collections.abc import Iterator
from typing import Any

import yaml

from data_io.base.errors import UserError
from data_io.base.splits import split_named
from data_io.base.text import parse_yaml
from data_io.formats.listing import require_name
from data_io.storage.text_files import read_names, read_start, read_text

EXTENSIONS = (".yaml", ".yml", ".data")
_NULLS = ("", "~", "null")


class _Loader(yaml.BaseLoader):
    """Every value stays text, or the classes `on` and `010` would be True and 8."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """With what `<<: *anchor` merges in. The mapping's own keys win, and then the first."""
        mapping = super().construct_mapping(node, deep)
        merged = mapping.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            mapping = dict(other) | mapping
        return mapping


@dataclasses.dataclass(frozen=True)
class Config:
    path: str = dataclasses.field(compare=False)
    names: dict[int, str]
    places: dict[str, list[str]]  # By split: its folders and lists, as written.
    base: str  # What they are relative to, as written.
    has_keypoints: bool
    names_file: str | None = None

    def find(self, written: str) -> str:
        if found := _find(self.path, self.base, written):
            return found
        raise UserError(
            f"{self.path} names '{written}', and there is no {os.path.join(self.base, written)} "
            f"from {os.path.dirname(self.path)}. Correct that, or its `path`."
        )


def is_config(path: str) -> bool:
    return bool(re.search(r"""(^|[{,])\s*["']?(names|nc)["']?\s*[:=]""", read_start(path), re.M))


def read(path: str) -> Config:
    entries = _entries(path)
    base, written, names_file = str(entries.get("path") or ""), entries.get("names") or [], None
    if isinstance(written, str):  # Darknet names a file.
        names_file = _find(path, base, written)
        written = read_names(names_file) if names_file else []
    pairs = written.items() if isinstance(written, dict) else enumerate(written)
    try:
        names = {int(key): require_name(None if x in _NULLS else x, path) for key, x in pairs}
    except ValueError:
        raise UserError(f"{path}: the keys of `names` must be class numbers.") from None
    count = str(entries.get("nc") or entries.get("classes") or "")
    if count.isdecimal() and names and int(count) != len(names):
        raise UserError(
            f"{path} says there are {count} classes, and names {len(names)}. Correct one."
        )
    places = {
        split: [str(one) for one in (value if isinstance(value, list) else [value])]
        for key, value in entries.items()
        if (split := key.isalpha() and key != "eval" and split_named(key))
        and value
        and value not in _NULLS
    }
    return Config(
        path, dict(sorted(names.items())), places, base, "kpt_shape" in entries, names_file
    )


def _entries(path: str) -> dict[str, Any]:
    if path.lower().endswith(".data"):
        return dict(re.findall(r"^\s*(\w+)\s*=\s*(.*?)\s*$", read_text(path), re.M))
    document = parse_yaml(read_text(path), path, _Loader)
    if not isinstance(document, dict):
        raise UserError(f"{path} does not describe YOLO data. It needs `train`, `val` and `names`.")
    return {key.strip().lower(): value for key, value in document.items()}


def _find(config: str, base: str, written: str) -> str | None:
    tried = _readings(os.path.dirname(config), base.replace("\\", "/"), written.replace("\\", "/"))
    return next(filter(os.path.exists, map(os.path.normpath, tried)), None)


def _readings(folder: str, base: str, written: str) -> Iterator[str]:
    """As Ultralytics reads a path, and then as it is once the data has moved beside its YAML."""
    # Roboflow writes ../train/images for the folder train/ beside the file.
    if not base and written.startswith("../"):
        yield os.path.join(folder, written[3:])
    for start in (folder, f"{folder}/datasets", f"{folder}/..", f"{folder}/../datasets"):
        yield os.path.join(start, base, written)
        if not base:
            break
    parts = os.path.join(base, written).strip("/").split("/")
    yield from (
        os.path.join(folder, *parts[n:]) for n in range(1, len(parts)) if ".." not in parts[n:]
    )
