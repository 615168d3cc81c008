"""An account of how data was read: its layout, its contents, and the role of each file."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from data_io.base.errors import abridged
from data_io.base.optional import with_defaults
from data_io.base.splits import TRAIN
from data_io.formats.listing import Listing, box_labels
from data_io.formats.tree import Tree, has_image_name
from data_io.sources import protocols
from data_io.sources.source import Source

# The roles of files. Each completes the phrase "Files that ...", and is a key of the JSON output.
_HOLDS_EXAMPLES = "hold the examples"
_DESCRIBES_EXAMPLES = "describe them"
_UNLABELLED_IMAGE = "are test images without labels"
_UNANNOTATED_IMAGE = "are images that no annotation names"
_NOT_DATA = "are not data"
_USED_ROLES = (_HOLDS_EXAMPLES, _DESCRIBES_EXAMPLES)

_PATHS_SHOWN = 3
_CLASSES_SHOWN = 6
_ABSENT_SHOWN = 100


@dataclasses.dataclass(frozen=True)
class Account:
    """What was found at a path, and what became of each file there.

    Attributes:
        path: The path that the user gave.
        layout: The name of the layout that the data was recognised as.
        title: That layout, in words.
        contents: A source for each split, or a listing of loose images.
        tree: The folder's files, if every one of them is to be explained.
        used: The files that hold examples. Ignored for a listing, which knows them itself.
        described_by: The files that describe the examples. Also ignored for a listing.
    """

    path: str
    layout: str
    title: str
    contents: dict[str, Source] | Listing
    tree: Tree | None = None
    used: Sequence[str] = ()
    described_by: Sequence[str] = ()

    @functools.cached_property
    def files(self) -> dict[str, list[str]]:
        """The paths that have each role. Every file is under exactly one."""
        paths_by_role = self._files_known_to_reader()
        for path in self._other_files(paths_by_role):
            is_image = isinstance(self.contents, Listing) and has_image_name(path)
            role = _UNANNOTATED_IMAGE if is_image else _NOT_DATA
            paths_by_role.setdefault(role, []).append(path)
        return {role: paths for role, paths in paths_by_role.items() if paths}

    def notice(self) -> str:
        """Returns the notice that a job prints when it opens the data."""
        unused = [self._describe_role(role) for role in self.files if role not in _USED_ROLES]
        if isinstance(self.contents, Listing) and self.contents.unused_columns:
            unused.append(f"the columns {abridged(self.contents.unused_columns)}")
        notice = f"Reading {self.path} as {self.title}: {self._describe_contents()}."
        if unused:
            notice += f" Not used: {'; '.join(unused)}."
        if absent := self._classes_absent_from_training():
            notice += f" Classes that training has none of: {abridged(absent, _ABSENT_SHOWN)}."
        return notice

    def to_json(self) -> dict[str, Any]:
        """Returns the layout, and the files by role. Of the used files, only a few are listed."""
        files = {}
        for role, paths in self.files.items():
            listed = paths[:_PATHS_SHOWN] if role in _USED_ROLES else paths  # Millions may be used.
            files[role] = {"count": len(paths), "paths": self._relative(listed)}
        return {"layout": self.layout, "files": files}

    def _files_known_to_reader(self) -> dict[str, list[str]]:
        listing = self.contents
        if not isinstance(listing, Listing):
            return {_HOLDS_EXAMPLES: list(self.used), _DESCRIBES_EXAMPLES: list(self.described_by)}
        left_out = {path for paths in listing.left_out.values() for path in paths}
        return {
            _HOLDS_EXAMPLES: list(dict.fromkeys(item.path for item in listing.items)),
            _DESCRIBES_EXAMPLES: sorted(set(listing.described_by) - left_out),
            _UNLABELLED_IMAGE: [item.path for item in listing.unlabelled],
            **listing.left_out,
        }

    def _other_files(self, paths_by_role: Mapping[str, Sequence[str]]) -> list[str]:
        """Returns the folder's files that have no role yet."""
        tree = self.tree
        if not tree:
            return []
        explained_count = sum(map(len, paths_by_role.values()))
        if explained_count == len(tree.paths) and tree.image_root == tree.root:
            return []  # The usual case, which needs no set of every path.
        explained = {path for paths in paths_by_role.values() for path in paths}
        return [path for path in tree.paths if path not in explained]

    def _describe_role(self, role: str) -> str:
        paths = self.files[role]
        return f"{len(paths):,} that {role} ({abridged(self._relative(paths), _PATHS_SHOWN)})"

    def _describe_contents(self) -> str:
        sizes = self._split_sizes()
        if self.layout == "columns" and sizes.keys() == {TRAIN}:
            return f"{sizes[TRAIN]:,} rows"
        splits = [name if size is None else f"{size:,} {name}" for name, size in sizes.items()]
        description = abridged(splits)
        if classes := self._classes():
            description += f"; {len(classes):,} classes ({abridged(classes, _CLASSES_SHOWN)})"
        return description

    def _split_sizes(self) -> Mapping[str, int | None]:
        if isinstance(self.contents, Listing):
            return collections.Counter(item.split for item in self.contents.items)
        # Arrays may differ in length, so long as the task does not use them together.
        return {
            name: len(source) if with_defaults(source, protocols.Columnar).has_one_length else None
            for name, source in self.contents.items()
        }

    def _classes(self) -> Sequence[str]:
        if not isinstance(self.contents, Listing):
            classes_of_splits = [source.schema.classes for source in self.contents.values()]
            return max(classes_of_splits, key=len, default=())
        if self.contents.classes:
            return self.contents.classes
        return self.contents.mask_palette.names if self.contents.mask_palette else ()

    def _classes_absent_from_training(self) -> list[str]:
        if isinstance(self.contents, Listing):
            items = [item for item in self.contents.items if item.split == TRAIN]
            present = {*box_labels(items), *(item.label for item in items)}
            return [name for name in self.contents.classes if items and name not in present]
        train = self.contents.get(TRAIN)
        if train is None or not train.schema.stored_labels:
            return []
        return [name for name, count in protocols.class_counts(train).items() if not count]

    def _relative(self, paths: Sequence[str]) -> list[str]:
        return list(map(self.tree.relative, paths)) if self.tree else list(paths)
