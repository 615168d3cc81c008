"""How data was understood, and what became of each of its files."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from data_io.base.errors import abridged
from data_io.base.splits import TRAIN
from data_io.formats.listing import Listing
from data_io.formats.tree import Tree, has_image_name
from data_io.sources.source import Source

USED, DESCRIBING, UNLABELLED = (
    "hold the examples",
    "describe them",
    "are test images without labels",
)
_UNNAMED, _OTHER = "are images that no annotation names", "are not data"
_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class Account:
    path: str
    layout: str
    title: str  # Of the layout.
    found: dict[str, Source] | Listing
    tree: Tree | None = None  # Of a folder whose every file is to be explained.
    used: Sequence[str] = ()  # Unless there is a listing, which knows these two itself.
    described_by: Sequence[str] = ()

    @functools.cached_property
    def files(self) -> dict[str, list[str]]:
        """Each file once, under what it is to the data."""
        roles = {USED: list(self.used), DESCRIBING: list(self.described_by)}
        if isinstance(listing := self.found, Listing):
            roles[USED] = list(dict.fromkeys(item.path for item in listing.items))
            roles[UNLABELLED] = [item.path for item in listing.unlabelled]
            roles |= listing.left_out
            aside = {path for paths in listing.left_out.values() for path in paths}
            roles[DESCRIBING] = sorted(set(listing.described_by) - aside)
        tree, count = self.tree, sum(map(len, roles.values()))
        if tree and (count != len(tree.paths) or tree.image_root != tree.root):
            explained = {path for paths in roles.values() for path in paths}
            for path in (path for path in tree.paths if path not in explained):
                is_spare = isinstance(listing, Listing) and has_image_name(path)
                roles.setdefault(_UNNAMED if is_spare else _OTHER, []).append(path)
        return {role: paths for role, paths in roles.items() if paths}

    def line(self) -> str:
        """All that a job says of it."""
        aside = [self._about(role) for role in self.files if role not in (USED, DESCRIBING)]
        left = f" Not used: {'; '.join(aside)}." if aside else ""
        return f"Reading {self.path} as {self.title}: {self._contents()}.{left}"

    def to_json(self) -> dict[str, Any]:
        """Those that hold or describe examples may be millions, and are only counted."""
        return {
            "layout": self.layout,
            "files": {
                role: {
                    "count": len(paths),
                    "paths": self._relative(
                        paths[:_SHOWN] if role in (USED, DESCRIBING) else paths
                    ),
                }
                for role, paths in self.files.items()
            },
        }

    def _about(self, role: str) -> str:
        paths = self.files[role]
        return f"{len(paths):,} that {role} ({abridged(self._relative(paths), _SHOWN)})"

    def _relative(self, paths: Sequence[str]) -> list[str]:
        return list(map(self.tree.relative, paths)) if self.tree else list(paths)

    def _contents(self) -> str:
        sizes: Mapping[str, int | None]
        if isinstance(found := self.found, Listing):
            sizes = collections.Counter(x.split for x in found.items)
            classes = found.classes or list(found.legend.names if found.legend else ())
        else:  # Arrays that a task will not use may differ in length.
            sizes = {name: len(one) if one.has_one_length else None for name, one in found.items()}
            classes = max((list(one.schema.classes) for one in found.values()), key=len, default=[])
        if self.layout == "columns" and sizes.keys() == {TRAIN}:
            return f"{sizes[TRAIN]:,} rows"
        splits = abridged(
            name if size is None else f"{size:,} {name}" for name, size in sizes.items()
        )
        return splits + f"; {len(classes):,} classes ({abridged(classes, 6)})" * bool(classes)
