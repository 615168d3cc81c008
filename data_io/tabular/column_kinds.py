"""What each column of a table is, by what the whole of it holds and by what the user says."""

import dataclasses
import re
import shlex
from collections.abc import Collection, Mapping

from data_io.base.splits import words_of
from data_io.base.text import as_meant
from data_io.formats.image_lists.sheets import folded
from data_io.schema import NO, YES, Field, family_of
from data_io.tabular.cells import UNREADABLE
from data_io.tabular.column_statistics import FEW, NAMED, Survey, Tally
from data_io.tabular.parsers import READINGS
from data_io.tabular.parts import UNNAMED

_ID_WORDS = {"id", "uuid", "guid"}
_ROW_NAMES = re.compile(r"id|index|idx|key|row(id|names?|number)?|(unnamed|indexlevel)\d*")
_MOSTLY, _ENOUGH_TO_TELL, _MANY = 0.9, 20, 30
_NOUNS = {
    "number": "a number",
    "boolean": "yes or no",
    "date": "a date",
    "image": "an image's name",
}
_ORDERS = {"day_first", "month_first", "year_first"}
_TEXT = Field("string", kind="category")


@dataclasses.dataclass(frozen=True)
class Wish:
    """What is known of a column beforehand."""

    kind: str | None = None
    is_the_users: bool = False  # Or else it is how training's table was read.
    trained: Field | None = None

    def survey(self) -> Survey:
        wanted = None if self.kind in (None, "id") else family_of(self.kind or "")
        return Survey([x for x in READINGS if wanted in (None, family_of(x))], bool(wanted))


@dataclasses.dataclass(frozen=True)
class Verdict:
    field: Field
    is_id: bool = False
    fault: str | None = None  # It matters only to those who use the column.
    drops_misfits: bool = False  # Whether such cells are bad rows. Otherwise they are gaps.
    notice: str | None = None


def decide(
    surveys: Mapping[str, Survey], wishes: Mapping[str, Wish], delimiters: Collection[str]
) -> dict[str, Verdict]:
    # How the other columns write decimals tells whether 1.234 is about one or about a thousand.
    ways = {
        kinds[0]
        for survey in surveys.values()
        if len(kinds := _fitting(survey, "number")) == 1 and not survey.stored_family
    } - {"time"}
    mark = next(iter(ways)) if len(ways) == 1 else None
    return {
        name: _Judge(name, survey, wishes[name], mark, ";" in delimiters).verdict()
        for name, survey in surveys.items()
    }


def misfit(name: str, text: str, field: Field) -> str:
    noun = f"a list of {field.shape[0]} numbers" if field.shape else _NOUNS[field.family]
    return f"its '{name}' is {text[:40]!r}, and not {noun}"


def _fitting(survey: Survey, family: str) -> list[str]:
    return [
        x for x, tally in survey.tallies.items() if family_of(x) == family and not tally.misfits
    ]


@dataclasses.dataclass(frozen=True)
class _Judge:
    name: str
    survey: Survey
    wish: Wish
    decimal_mark: str | None  # The reading that the table's other numbers need.
    has_semicolons: bool

    def verdict(self) -> Verdict:
        survey, wished = self.survey, self.wish.kind
        if survey.stored_family == UNREADABLE and survey.first:
            fault = (
                f"{survey.first.where}: '{self.name}' is of a type that cannot be learnt from "
                f"{survey.first.text}. Save it as numbers or text, or leave it out of INPUTS."
            )
            return Verdict(_TEXT, fault=fault)
        if wished and family_of(wished) == "category":
            return Verdict(Field("string", kind=wished))
        if wished == "image" and not survey.stored_family:  # Names may lack their extensions.
            return Verdict(Field("string", kind="image"))
        if not survey.filled:
            kind = wished if wished in READINGS else "number"
            return Verdict(self.wish.trained or self._field(kind or "", Tally()), wished == "id")
        if wished and wished != "id":
            return self._as_read()
        return self._named_as_an_id() or self._as_text() or self._as_read()

    @property
    def _best(self) -> tuple[str, Tally]:
        tallies = self.survey.tallies
        return min(tallies.items(), key=lambda pair: pair[1].misfits, default=("", Tally()))

    @property
    def _are_distinct(self) -> bool:
        return len(self.survey.sample) >= _MOSTLY * self.survey.sample.total()

    @property
    def _are_whole(self) -> bool:
        return all(re.fullmatch(r"-?\d+(\.0)?", text) for text in self.survey.sample)

    def _named_as_an_id(self) -> Verdict | None:
        """With repeats, as `store_id` has, it is of categories."""
        words, (kind, tally) = words_of(self.name) or [""], self._best
        is_marked = bool({words[0], words[-1]} & _ID_WORDS)
        is_sure = self.wish.kind == "id" or folded(self.name) == "id"
        is_sure |= self.name.startswith(UNNAMED)
        is_measure = not self._are_whole and not tally.misfits
        if not is_sure and (
            is_measure or not (is_marked or _ROW_NAMES.fullmatch(folded(self.name)))
        ):
            return None
        if not (is_sure or self._are_distinct):
            return Verdict(_TEXT) if is_marked else None
        is_number = self._are_whole and not tally.misfits and not self.survey.has_digits_that_count
        if is_number or (kind == "image" and not tally.misfits):
            return Verdict(self._field(kind, tally), is_id=kind != "image")
        return Verdict(Field("string", kind="code"), is_id=True)

    def _as_text(self) -> Verdict | None:
        """Unless it is of another kind, or so nearly that a mistake is more likely."""
        survey, (kind, tally) = self.survey, self._best
        is_nearly = tally.misfits <= (1 - _MOSTLY) * survey.filled
        is_nearly |= len(tally.strays) <= FEW and len(tally.values) > 2 * len(tally.strays)
        if kind == "boolean":  # "Maybe" makes three categories, and a lone "F" is not false.
            is_nearly = not tally.misfits and (len(tally.values) > 1 or len(max(survey.sample)) > 1)
        is_code = kind == "number" and survey.has_digits_that_count and self._are_whole
        if is_nearly and not is_code and not survey.is_declared_category:
            return None
        if survey.with_a_unit >= _MOSTLY * survey.filled and len(survey.sample) > _MANY:
            assert survey.first
            fault = (
                f"{survey.first.where}: '{self.name}' is {survey.first.text!r}, a number with a "
                f"unit. Put the unit in the header, or pass {self._flag('category')}."
            )
            return Verdict(_TEXT, fault=fault)
        if self._are_distinct and survey.filled >= _ENOUGH_TO_TELL:
            return Verdict(_TEXT, is_id=True)
        return Verdict(_TEXT, fault=self._slip())

    def _slip(self) -> str | None:
        """Among very many names, two that are nearly alike are no sign of one."""
        places, usual = self.survey.places, dict[str, str]()
        for text in sorted(places, key=lambda x: -self.survey.sample[x]) * (len(places) <= NAMED):
            if (other := usual.setdefault(as_meant(text), text)).lower() != text.lower():
                return (
                    f"{places[text]}: '{self.name}' is {text!r}, and elsewhere {other!r}. Spell "
                    f"them alike, or pass {self._flag('category')} if they differ."
                )
        return None

    def _as_read(self) -> Verdict:
        kind, tally = self._best
        if tally.misfits:
            return self._with_strays(kind, tally)
        if len(rivals := _fitting(self.survey, family_of(kind))) > 1 and self.survey.doubt:
            if not (settled := self._settled(rivals)):
                return Verdict(self._field(kind, tally), fault=self._as_ambiguous(rivals))
            kind = settled
        field = self._field(kind, tally)
        if kind == "list" and (odd := [x for n, x in tally.values.items() if (n,) != field.shape]):
            fault = (
                f"{odd[0].where}: its '{self.name}' is a list that does not have {field.shape[0]} "
                "numbers, as the others do. Pad the lists to one length, or leave it out of INPUTS."
            )
            return Verdict(field, fault=fault, drops_misfits=True)
        is_id = kind == "number" and not self.wish.kind and self._counts_rows
        return Verdict(field, is_id, self._of_numbers() or self._of_dates(kind))

    def _of_numbers(self) -> str | None:
        """An amount without its currency is plainly in that of the others. 10 beside 5% is not."""
        marks = [x for mark, x in self.survey.marks.items() if mark or "%" in self.survey.marks]
        if len(marks) < 2 or self.wish.is_the_users:
            return None
        return (
            f"{marks[1].where}: '{self.name}' is {marks[1].text!r}, and elsewhere "
            f"{marks[0].text!r}. Give them one unit, or pass {self._flag('number')} if they have."
        )

    def _of_dates(self, kind: str) -> str | None:
        wished = self.wish.kind or ""
        if kind != wished and {kind, wished} <= _ORDERS and wished in self.survey.ruled_out:
            where, text = self.survey.ruled_out[wished]
            return (
                f"{where}: '{self.name}' is {text!r}, and was to be read as {wished}. Correct it, "
                f"or pass {self._flag(kind)}."
            )
        if kind in (*_ORDERS, "date") and (late := self.survey.without_a_century):
            return (
                f"{late.where}: '{self.name}' is {late.text!r}, which does not tell its century. "
                "Save the years with four digits."
            )
        return None

    @property
    def _counts_rows(self) -> bool:
        texts = list(self.survey.sample.elements())
        counting = (list(map(str, range(first, first + len(texts)))) for first in (0, 1))
        return len(texts) >= _ENOUGH_TO_TELL and texts in counting

    def _settled(self, rivals: list[str]) -> str | None:
        assert self.survey.doubt
        if "number" not in rivals or self.wish.is_the_users:
            return self.wish.kind if self.wish.kind in rivals else None
        usual = "decimal_comma" if self.has_semicolons else "number"
        is_plain = "," not in self.survey.doubt.text and not self.has_semicolons
        return self.decimal_mark or (usual if is_plain or usual == self.wish.kind else None)

    def _as_ambiguous(self, rivals: list[str]) -> str:
        assert self.survey.doubt
        where, text = self.survey.doubt
        doubt = "which of its parts is the day"
        if "number" in rivals:
            doubt = "whether that mark is for decimals or for thousands"
        return (
            f"{where}: '{self.name}' is {text!r}, and nothing in the column tells {doubt}. Pass "
            f"{' or '.join(map(self._flag, rivals))}."
        )

    def _with_strays(self, kind: str, tally: Tally) -> Verdict:
        field, (text, where) = self._field(kind, tally), next(iter(tally.strays.items()))
        are_words = not tally.has_stray_figures and tally.misfits < self.survey.filled
        if self.wish.is_the_users and are_words:
            notice = f"{tally.misfits:,} words in '{self.name}', such as {text!r}, are gaps."
            return Verdict(field, notice=notice)
        others = f"{self.survey.filled - tally.misfits:,} other values are"
        fixes = ["Correct it", "pass --skip_bad to leave such rows out"]
        fixes += [f"pass {self._flag(kind)} if such words are gaps"] * are_words
        if self.wish.trained:
            others = "it was in training"
        else:
            fixes.append(f"pass {self._flag('category')} if they are all names")
        fault = (
            f"{where}: {misfit(self.name, text, field)}, as {others}. "
            f"{', '.join(fixes[:-1])}, or {fixes[-1]}."
        )
        return Verdict(field, fault=fault, drops_misfits=True)

    def _field(self, kind: str, tally: Tally) -> Field:
        trained = self.wish.trained
        if kind == "image":
            return Field("string", kind=kind)
        if kind == "list":
            shape = trained.shape if trained else (int(next(iter(tally.values), 1)),)
            return Field("float64", shape, kind=kind)
        words: tuple[str, ...] = ()
        if kind == "boolean":
            seen = {value: sighting.text for value, sighting in tally.values.items()}
            words = seen.get(0, NO[0]), seen.get(1, YES[0])
        return Field("float64", kind=kind, words=words)

    def _flag(self, kind: str) -> str:
        return f"--column={shlex.quote(f'{self.name}:{kind}')}"
