"""Reads the files that describe YOLO data: Ultralytics' YAML, and Darknet's .data."""

import dataclasses
import os
import re
from collections.abc import Iterator
from typing import Any

import yaml

from data_io.base.errors import UserError, abridged
from data_io.base.parsing import parse_yaml
from data_io.base.splits import split_named
from data_io.formats.listing import require_class_name
from data_io.formats.tree import Tree
from data_io.storage.text_files import read_names, read_start, read_text

EXTENSIONS = (".yaml", ".yml", ".data")
NameByIndex = dict[int, str]

_NULLS = ("", "~", "null")
_CLASSES_KEY = re.compile(r"""(^|[{,])\s*["']?(names|nc|kpt_shape)["']?\s*[:=]""", re.M)


class _TextLoader(yaml.BaseLoader):
    """Keeps every value as text. Otherwise the classes `on` and `010` would become True and 8."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """Adds support for `<<: *anchor`. The mapping's own keys win, then the first merged."""
        mapping = super().construct_mapping(node, deep)
        merged = mapping.pop("<<", [])
        for other in _as_list(merged):
            mapping = dict(other) | mapping
        return mapping


@dataclasses.dataclass(frozen=True)
class YoloConfig:
    """One config file. Two configs are equal if they say the same, wherever they are.

    Attributes:
        path: Where the config is.
        names: The class names.
        split_paths: The folders and lists of each split, as written.
        base: The config's `path` entry, as written, to which those are relative.
        has_keypoints: Whether keypoints follow the box on each line of labels.
        names_file: The file that holds the class names, in Darknet's form.
    """

    path: str = dataclasses.field(compare=False)
    names: NameByIndex
    split_paths: dict[str, list[str]]
    base: str
    has_keypoints: bool
    names_file: str | None = None

    @property
    def files(self) -> list[str]:
        """The files that the config was read from."""
        return [self.path, self.names_file] if self.names_file else [self.path]

    def resolve(self, written: str) -> str:
        """Returns the existing path that one of `split_paths` means, or raises UserError."""
        if path := _find_existing(self.path, self.base, written):
            return path
        raise UserError(
            f"{self.path} names '{written}', and there is no {os.path.join(self.base, written)} "
            f"from {os.path.dirname(self.path)}. Correct that, or its `path`."
        )


def find_configs(tree: Tree) -> list[str]:
    """Returns the YAML and .data files in the tree that name or count classes, or keypoints."""
    paths = tree.files_ending(*EXTENSIONS)
    return [path for path in paths if _CLASSES_KEY.search(read_start(path))]


def read_sole_config(tree: Tree) -> YoloConfig | None:
    """Returns the tree's config, if it has one. YAML takes precedence over .data.

    Raises:
        UserError: If several configs disagree.
    """
    paths = find_configs(tree)
    yaml_paths = [path for path in paths if not path.endswith(".data")]
    configs = [read(path) for path in yaml_paths or paths]
    if not configs:
        return None
    if tree.hints.cross_checks and any(config != configs[0] for config in configs):
        raise UserError(f"{abridged(paths, 3)} each describe the data. Pass one of them as --data.")
    return configs[0]


def read(path: str) -> YoloConfig:
    """Reads one config.

    Raises:
        UserError: If the file is not a YOLO config, or its classes are inconsistent.
    """
    entries = _read_entries(path)
    base = str(entries.get("path") or "")
    written_names = entries.get("names") or []
    names_file = None
    if isinstance(written_names, str):  # Darknet names a file.
        names_file = _find_existing(path, base, written_names)
        written_names = read_names(names_file) if names_file else []
    names = _parse_names(path, written_names)

    count = str(entries.get("nc") or entries.get("classes") or "")
    if count.isdecimal() and names and int(count) != len(names):
        raise UserError(
            f"{path} says there are {count} classes, and names {len(names)}. Correct one."
        )
    return YoloConfig(
        path=path,
        names=names,
        split_paths=_parse_split_paths(entries),
        base=base,
        has_keypoints="kpt_shape" in entries,
        names_file=names_file,
    )


def _read_entries(path: str) -> dict[str, Any]:
    if path.lower().endswith(".data"):
        return dict(re.findall(r"^\s*(\w+)\s*=\s*(.*?)\s*$", read_text(path), re.M))
    document = parse_yaml(read_text(path), path, _TextLoader)
    if not isinstance(document, dict):
        raise UserError(f"{path} does not describe YOLO data. It needs `train`, `val` and `names`.")
    return {key.strip().lower(): value for key, value in document.items()}


def _parse_names(path: str, written: dict[str, Any] | list[Any]) -> NameByIndex:
    pairs = written.items() if isinstance(written, dict) else enumerate(written)
    try:
        names = {
            int(index): require_class_name(None if name in _NULLS else name, path)
            for index, name in pairs
        }
    except ValueError:
        raise UserError(f"{path}: the keys of `names` must be class numbers.") from None
    return dict(sorted(names.items()))


def _parse_split_paths(entries: dict[str, Any]) -> dict[str, list[str]]:
    split_paths = {}
    for key, value in entries.items():
        if not key.isalpha() or key == "eval":  # Darknet's `eval` names a metric.
            continue
        split = split_named(key)
        if split and value and value not in _NULLS:
            split_paths[split] = [str(path) for path in _as_list(value)]
    return split_paths


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _find_existing(config_path: str, base: str, written: str) -> str | None:
    folder = os.path.dirname(config_path)
    for candidate in _candidate_paths(folder, base.replace("\\", "/"), written.replace("\\", "/")):
        path = os.path.normpath(candidate)
        if os.path.exists(path):
            return path
    return None


def _candidate_paths(folder: str, base: str, written: str) -> Iterator[str]:
    """Yields what a path in a config in `folder` could mean, the likeliest first."""
    # Roboflow writes ../train/images for the folder train/ beside the config.
    if not base and written.startswith("../"):
        yield os.path.join(folder, written.removeprefix("../"))

    # These are the places where Ultralytics would look.
    yield os.path.join(folder, base, written)
    if base:
        for start in (f"{folder}/datasets", f"{folder}/..", f"{folder}/../datasets"):
            yield os.path.join(start, base, written)

    # The data may since have moved beside its config, so drop leading folders one by one.
    names = os.path.join(base, written).strip("/").split("/")
    for dropped in range(1, len(names)):
        if ".." not in names[dropped:]:
            yield os.path.join(folder, *names[dropped:])
