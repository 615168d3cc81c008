"""Two passes over a table: one to tell what its columns are, and one to store them."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from data_io import images
from data_io.base.console import progress
from data_io.base.errors import BadExample, Faults, UserError, suggest
from data_io.base.parallel import ordered_map
from data_io.base.splits import split_named
from data_io.formats.image_lists.columns import SPLIT_HEADERS
from data_io.formats.image_lists.sheets import OnBad, folded
from data_io.formats.tree import Tree
from data_io.hints import Hints
from data_io.images import depth
from data_io.schema import Schema
from data_io.storage import files
from data_io.tabular import column_kinds
from data_io.tabular.cells import Cells
from data_io.tabular.column_kinds import Wish
from data_io.tabular.column_statistics import Survey
from data_io.tabular.parts import UNNAMED, Part, Piece
from data_io.tabular.storing import Kept, Writer

_IMAGES_AT_ONCE = 64


class Conversion:
    def __init__(
        self, splits: Mapping[str, Sequence[Part]], tree: Tree, faults: Faults, is_split: bool
    ) -> None:
        """Images are looked for in `tree`. Unless the table `is_split`, a column may split it."""
        self._splits, self._tree, self._faults = splits, tree, faults
        self._images: dict[str, Any] = {}  # Each file's stamp.
        self._lacks_images = False
        parts = list(itertools.chain(*splits.values()))
        self._wishes = _wishes(parts, tree.hints)
        surveys = {name: wish.survey() for name, wish in self._wishes.items()}
        for part in parts:
            for piece in _pieces(part, "Looking at", faults.add):
                for name, array in piece.columns.items():
                    surveys[name].add(Cells(array), piece)
        self._verdicts = column_kinds.decide(surveys, self._wishes, {x.delimiter for x in parts})
        self._singles = {name for name, survey in surveys.items() if survey.is_single}
        self._split_column = None if is_split else _split_column(surveys)
        self._unused = {self._split_column} | {
            name for name, x in surveys.items() if name.startswith(UNNAMED) and not x.filled
        }
        self._column_faults = {
            name: verdict.fault
            for name, verdict in self._verdicts.items()
            if verdict.fault and not (verdict.drops_misfits and self._skips(name))
        }

    def write(self, folder: str) -> dict[str, Any]:
        """Returns the manifest."""
        writers: dict[str, Writer] = {}
        with contextlib.ExitStack() as stack:
            for usual, parts in self._splits.items():
                for part in parts:
                    # The first pass has reported the lines that do not fit.
                    for whole in _pieces(part, "Storing", lambda *_: None):
                        for split, piece in self._by_split(whole, usual):
                            if split not in writers:
                                prefix, schema = os.path.join(folder, split), self._schema(part)
                                writers[split] = Writer(stack, prefix, schema, self._singles)
                            self._store(piece, part, writers[split])
            entries = {x: writers[x].entry() | {"faults": self._column_faults} for x in writers}
        return {
            "splits": entries,
            "skipped": self._faults.found,
            "notices": [verdict.notice for verdict in self._verdicts.values() if verdict.notice],
            "images": None if self._lacks_images else self._images,
        }

    def _skips(self, name: str) -> bool:
        """A column that a trained model does not use costs no row."""
        trained = self._tree.hints.trained
        return self._faults.skip and (trained is None or name in trained.fields)

    def _schema(self, part: Part) -> Schema:
        own = {x: self._verdicts[x] for x in part.names if x not in self._unused}
        ids = tuple(name for name, verdict in own.items() if verdict.is_id)
        return Schema({name: verdict.field for name, verdict in own.items()}, ids=ids)

    def _by_split(self, piece: Piece, usual: str) -> Iterator[tuple[str, Piece]]:
        if self._split_column is None:
            yield usual, piece
            return
        codes, texts = Cells(piece.columns[self._split_column]).texts
        splits = np.array([split_named(text) or "" for text in texts.to_pylist()])[codes]
        for row in np.flatnonzero(splits == "").tolist():
            cause = f"its '{self._split_column}' is not train, validation or test"
            self._faults.add(piece.where(row), cause)
        for split in filter(None, np.unique(splits).tolist()):
            own = splits == split
            columns = {name: array.filter(own) for name, array in piece.columns.items()}
            yield split, dataclasses.replace(piece, places=piece.places[own], columns=columns)

    def _store(self, piece: Piece, part: Part, writer: Writer) -> None:
        columns: dict[str, np.ndarray | Kept] = {}
        causes: dict[int, str] = {}  # By row.
        for name, field in writer.schema.fields.items():
            cells = Cells(piece.columns[name])
            if field.family == "category":
                codes, texts = cells.categories(field.kind)
                columns[name] = writer.keep(texts).take(codes)
            elif field.family == "image":
                columns[name] = self._keep_images(name, cells, piece, part, writer, causes)
            else:
                values = cells.read(field.kind)
                columns[name] = cells.lists(field.shape[0] or 0) if field.shape else values
                if self._verdicts[name].drops_misfits and self._skips(name):
                    fits = values == field.shape[0] if field.shape else ~np.isnan(values)
                    for row in np.flatnonzero(~fits & ~cells.is_gap).tolist():
                        causes[row] = column_kinds.misfit(name, cells.text(row), field)
        for row in sorted(causes):
            self._faults.add(piece.where(row), causes[row])
        writer.add(piece, columns, ~np.isin(np.arange(len(piece.places)), list(causes)))

    def _keep_images(
        self,
        name: str,
        cells: Cells,
        piece: Piece,
        part: Part,
        writer: Writer,
        causes: dict[int, str],
    ) -> Kept:
        codes, given = np.arange(len(cells.array)), cells.array
        if cells.family != "image":
            codes, given = cells.categories("category")

        def load(one: str | bytes | None) -> bytes | BadExample:
            try:
                return self._image(one, part) if one and name not in self._column_faults else b""
            except BadExample as cause:
                return cause

        kept = []
        for start in range(0, len(given), _IMAGES_AT_ONCE):
            found = list(ordered_map(load, given[start : start + _IMAGES_AT_ONCE].to_pylist()))
            bad = {nth: x for nth, x in enumerate(found, start) if isinstance(x, BadExample)}
            self._lacks_images |= bool(bad)
            for nth, cause in bad.items():
                for row in np.flatnonzero(codes == nth).tolist():
                    if self._skips(name):
                        causes[row] = str(cause)
                    else:
                        fix = "Fix it, give its folder with --images, or pass --skip_bad."
                        self._column_faults.setdefault(name, f"{piece.where(row)}: {cause}. {fix}")
            contents = [x if isinstance(x, bytes) else b"" for x in found]
            kept.append(writer.keep(pa.array(contents, pa.large_binary()), are_images=True))
        return Kept(*map(np.concatenate, zip(*kept, strict=True))).take(codes)

    def _image(self, given: str | bytes, part: Part) -> bytes:
        if isinstance(given, str):
            path = self._tree.find_image(given, beside=part.label if part.is_file else None)
            self._images[path], given = files.stamp(path), images.read_file(path)
        if depth.values_of(given) is not None:
            raise BadExample("its image has more than 8 bits, which a table's may not")
        return images.store(given).content


def _pieces(part: Part, doing: str, on_bad: OnBad) -> Iterator[Piece]:
    return progress(part.pieces(on_bad), f"{doing} {part.label}", None, "blocks")


def _wishes(parts: Sequence[Part], hints: Hints) -> dict[str, Wish]:
    trained: Schema = hints.trained or Schema()
    wishes = {name: Wish() for part in parts for name in part.names}
    for name in wishes.keys() & set(trained.ids):
        wishes[name] = Wish("id")
    for name in wishes.keys() & trained.fields.keys():
        wishes[name] = Wish(trained.fields[name].kind, trained=trained.fields[name])
    for name, kind in hints.columns.items():
        if name in wishes and not (kind == "id" and wishes[name].trained):
            wishes[name] = Wish(kind, True, wishes[name].trained)
        elif not hints.is_other_data:
            raise UserError(
                f"--column names '{name}', and {parts[0].label} has no such column. "
                f"{suggest(name, wishes)}"
            )
    return wishes


def _split_column(surveys: Mapping[str, Survey]) -> str | None:
    for name in (x for x in surveys if folded(x) in SPLIT_HEADERS):
        sample = surveys[name].sample
        if 2 * sum(count for text, count in sample.items() if split_named(text)) > sample.total():
            return name
    return None
