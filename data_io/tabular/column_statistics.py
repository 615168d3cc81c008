"""What a pass over a whole column shows of it. `verdicts` decides what follows from that."""

import collections
import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_io.schema import family_of
from data_io.tabular import parsers
from data_io.tabular.cells import Cells
from data_io.tabular.parts import Piece

_SAMPLED = 50_000
FEW, NAMED = 5, 200
_WITH_A_UNIT = r"^[-+]?(\d+[.,]\d+ ?|\d+ |\d+°)[\pL°]\S{0,7}$"
_MARK = r"%|\p{Sc}"
_LATE = 70 * 365.25 * 86_400  # From 2040 on, a year of two digits more likely meant 19xx.
_DIGITS_THAT_COUNT = r"^(0\d+|-?\d{16,})$"  # A number would lose some.


class Sighting(NamedTuple):
    where: str
    text: str


@dataclasses.dataclass
class Tally:
    """How one reading has fared."""

    misfits: int = 0
    strays: dict[str, str] = dataclasses.field(default_factory=dict)  # A few, each with its place.
    has_stray_figures: bool = False
    values: dict[float, Sighting] = dataclasses.field(default_factory=dict)  # The first few.


class Survey:
    def __init__(self, kinds: list[str], is_wished: bool) -> None:
        """`kinds` are the readings to try."""
        self._is_wished = is_wished
        self.tallies = {kind: Tally() for kind in kinds}
        self.filled = 0
        self.first: Sighting | None = None
        self.doubt: Sighting | None = None  # A value that two readings take differently.
        self.ruled_out: dict[str, Sighting] = {}  # The first value that each reading failed at.
        self.without_a_century: Sighting | None = None
        self.marks: dict[str, Sighting] = {}  # Of numbers: a currency, '%', or '' for neither.
        self.stored_family: str | None = None
        self.is_declared_category = False
        self.is_single = True  # Whether float32 holds it.
        self.has_digits_that_count = False
        self.with_a_unit = 0
        self.places: dict[str, str] = {}  # Where each text is first, until there are over NAMED.
        self.sample: collections.Counter[str] = collections.Counter()  # In order of first sight.

    def add(self, cells: Cells, piece: Piece) -> None:
        if not len(filled := np.flatnonzero(~cells.is_gap)):
            return
        self.filled += len(filled)
        self.first = self.first or Sighting(piece.where(filled[0]), cells.text(filled[0]))
        self.stored_family = cells.family or self.stored_family
        self.is_declared_category |= cells.is_declared_category
        self._note_the_spelling(cells, filled)
        if not cells.family and len(self.places) <= NAMED:
            for row in _firsts(cells.texts.codes, filled, NAMED + 1):
                self.places.setdefault(cells.text(row), piece.where(row))
        if cells.family:  # Its type leaves no doubt.
            own = [kind for kind in self.tallies if family_of(kind) == cells.family]
            if own or not self._is_wished:
                self.tallies = {kind: self.tallies[kind] for kind in own[:1]}
        found = {kind: cells.read(kind) for kind in self.tallies}
        for kind, values in found.items():
            self._count(tally := self.tallies[kind], values, filled, cells, piece)
            for text, where in itertools.islice(tally.strays.items(), 1):
                self.ruled_out.setdefault(kind, Sighting(where, text))
            if not cells.family and family_of(kind) == "number":
                self._note_the_marks(np.flatnonzero(np.abs(values) > 0), cells, piece)
            if not cells.family and family_of(kind) == "date" and not tally.misfits:
                self._note_the_century(np.flatnonzero(values >= _LATE), cells, piece)
        if fitting := {kind: x for kind, x in self.tallies.items() if not x.misfits}:
            self.tallies = fitting  # The others can no longer fit it all.
        for one, other in itertools.combinations(fitting, 2):
            if family_of(one) == family_of(other) and not self.doubt:
                for row in filled[found[one][filled] != found[other][filled]][:1]:
                    self.doubt = Sighting(piece.where(row), cells.text(row))

    def _note_the_spelling(self, cells: Cells, filled: np.ndarray) -> None:
        stored = cells.array.type
        self.is_single &= getattr(stored, "value_type", stored) == pa.float32()
        if (room := _SAMPLED - self.filled + len(filled)) > 0:
            codes, values = cells.texts
            self.sample.update(values.take(codes[filled[:room]]).to_pylist())
        if pa.types.is_integer(stored):
            self.has_digits_that_count |= np.nanmax(np.abs(cells.read("number"))) >= 1e15
        elif cells.family is None:
            codes, values = cells.texts
            self.has_digits_that_count |= bool(parsers.matches(values, _DIGITS_THAT_COUNT).any())
            if len(self.tallies) > 2:  # Otherwise it is plainly of numbers, or of another kind.
                self.with_a_unit += parsers.matches(values, _WITH_A_UNIT)[codes].sum()

    def _note_the_marks(self, rows: np.ndarray, cells: Cells, piece: Piece) -> None:
        codes, texts = cells.texts
        marks = np.zeros(len(texts), int)
        if len(rows) and (has_one := parsers.matches(texts, _MARK)).any():
            found = pc.extract_regex(texts.filter(has_one), f"(?P<mark>{_MARK})").field(0)
            marks[has_one] = list(map(ord, found.to_pylist()))
        for row in _firsts(marks[codes], rows, FEW):
            mark = chr(marks[codes[row]]).strip("\0")
            self.marks.setdefault(mark, Sighting(piece.where(row), cells.text(row)))

    def _note_the_century(self, late: np.ndarray, cells: Cells, piece: Piece) -> None:
        codes, texts = cells.texts
        if len(late) and not self.without_a_century:
            for row in late[~parsers.matches(texts, r"\d{4}")[codes[late]]][:1]:
                self.without_a_century = Sighting(piece.where(row), cells.text(row))

    @staticmethod
    def _count(
        tally: Tally, values: np.ndarray, filled: np.ndarray, cells: Cells, piece: Piece
    ) -> None:
        fits = ~np.isnan(values[filled])
        if len(tally.values) <= 2 * FEW:
            for row in _firsts(values, filled[fits], 2 * FEW + 1):
                tally.values.setdefault(values[row], Sighting(piece.where(row), cells.text(row)))
        if len(misfits := filled[~fits]):
            codes, texts = cells.texts
            tally.misfits += len(misfits)
            tally.has_stray_figures |= parsers.matches(texts, r"^[^#]*[1-9]")[codes[misfits]].any()
            for row in _firsts(codes, misfits, FEW + 1) if len(tally.strays) <= FEW else ():
                tally.strays.setdefault(cells.text(row), piece.where(row))


def _firsts(values: np.ndarray, rows: np.ndarray, most: int) -> np.ndarray:
    """Those of `rows` that are the first with their value."""
    return rows[np.sort(np.unique(values[rows], return_index=True)[1])[:most]]
