"""What an example holds: its fields, and the names of its classes."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from data_io.base.errors import UserError, abridged, suggest
from data_io.hints import MaskPalette, PixelRange

Example = dict[str, Any]  # Values by field: of one example, or with a first axis of many.

# The names under which tasks find the usual fields, whatever the files call them.
IMAGE = "image"
LABEL = "label"
ID = "id"
GROUP = "group"
MASK = "mask"  # A PNG of class indexes.
BOX_EDGES = ("box_xmin", "box_ymin", "box_xmax", "box_ymax")  # Fractions of the upright image.
BOX_LABEL = "box_label"
BOX_FLAGS = ("box_crowd", "box_difficult")

IGNORED_PIXEL = 255  # In a mask, the index of pixels that do not count.
# Completes a message about rows that differ in length.
PADDING_ADVICE = (
    "Pad them to one length, and give the padding no weight in the loss, with tasks.Weighted."
)

# How tables spell these values, in lower case. An export knows the words too.
MISSING_VALUE_WORDS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n")
# Where a number, a date or a boolean is expected, more words mean that there is none.
NO_NUMBER_WORDS = (*MISSING_VALUE_WORDS, "none", "nat", "-", "--", "\u2013", "\u2014", "?", ".")
FALSE_WORDS = ("false", "no", "n", "f", "0", "0.0", "falsch", "nein", "faux", "non", "falso")
TRUE_WORDS = (
    *("true", "yes", "y", "t", "1", "1.0"),
    *("wahr", "ja", "vrai", "oui", "verdadero", "sí", "si"),
)

_FAMILY_BY_KIND = {
    "decimal_comma": "number",
    "time": "number",
    "code": "category",
    "day_first": "date",
    "month_first": "date",
    "year_first": "date",
    "year_month": "date",
    "numeric_date": "date",
}
# These are left out of a schema's JSON when they are empty.
_OPTIONAL_KEYS = {"pixel_range", "legend", "ids", "kind", "words", "missing"}


def family_of(kind: str) -> str:
    """Returns what a table's column of this kind holds, however it is spelt: 'date', say."""
    return _FAMILY_BY_KIND.get(kind, kind)


@dataclasses.dataclass(frozen=True)
class Field:
    """The type of one value of an example. The names of the attributes are stored keys.

    Attributes:
        dtype: A NumPy name such as "float32", or "string".
        shape: The shape for one example. (None,) is a list of any length.
        key: The field's name in a tf.train.Example.
        raw: Whether a tf.train.Example holds the field as little-endian bytes.
        kind: For a table's column, how it was read. Its missing values are NaN, or empty text.
        words: For a boolean column, how it spells false and true.
        missing: The texts that mean a missing value in a column. () stands for the usual ones of
            its kind. Any other value starts with "", so ("",) is only the empty cell. Among
            categories they replace the usual ones, and in other columns they add to them.
    """

    dtype: str
    shape: tuple[int | None, ...] = ()
    key: str = ""
    raw: bool = False
    kind: str = ""
    words: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()

    @property
    def missing_words(self) -> tuple[str, ...]:
        """For a column of categories, the texts that mean a missing value."""
        return self.missing or (("",) if self.kind == "code" else MISSING_VALUE_WORDS)

    @property
    def family(self) -> str:
        """What a table's column holds, however it is spelt. Empty for any other field."""
        return family_of(self.kind)

    @property
    def spec(self) -> tf.TensorSpec:
        """The type of one example's value."""
        return tf.TensorSpec(self.shape, self.dtype)

    def __str__(self) -> str:
        return f"{self.family or self.dtype}{list(self.shape) if self.shape else ''}"


@dataclasses.dataclass(frozen=True)
class Schema:
    """What every example of a source holds. The names of the attributes are stored keys.

    Attributes:
        fields: Each field, by the name under which tasks get it.
        classes: The names of the classes. A label is an index into these.
        stored_labels: How the files spell each class. Sources turn these into indexes.
        pixel_range: The range from which images of over 8 bits were scaled.
        legend: What the values in the masks stand for.
        ids: The columns that name a table's rows, whether they are selected or not.
    """

    fields: dict[str, Field] = dataclasses.field(default_factory=dict)
    classes: tuple[str, ...] = ()
    stored_labels: tuple[int | str, ...] = ()
    pixel_range: PixelRange | None = None
    legend: MaskPalette | None = None
    ids: tuple[str, ...] = ()

    @property
    def is_table(self) -> bool:
        """Whether the fields are a table's columns."""
        return any(field.kind for field in self.fields.values())

    @property
    def has_image_columns(self) -> bool:
        """Whether this is a table with a column of images."""
        return any(field.kind == "image" for field in self.fields.values())

    @property
    def label_field(self) -> str | None:
        """The field that indexes `classes`, known by its name or as the only one that could."""
        for name in (LABEL, BOX_LABEL):
            if name in self.fields:
                return name
        candidates = [
            name
            for name, field in self.fields.items()
            if "int" in field.dtype and field.shape in ((), (1,))
        ]
        return candidates[0] if len(candidates) == 1 else None

    def select(self, names: Iterable[str]) -> "Schema":
        """Returns the schema with only these fields, in this order.

        Raises:
            UserError: If there is no field of one of the names.
        """
        fields = {}
        for name in names:
            if name in self.fields:
                fields[name] = self.fields[name]
            elif self.is_table:
                raise UserError(f"The table has no column '{name}'. {suggest(name, self.fields)}")
            else:
                raise UserError(
                    f"The data has no field '{name}'. It has: {abridged(self.fields)}. "
                    "Use one of those names, or other data."
                )
        return dataclasses.replace(self, fields=fields)

    def to_json(self) -> dict[str, Any]:
        """Returns the schema as runs and packed data store it."""

        def without_empty_options(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: value for key, value in pairs if value or key not in _OPTIONAL_KEYS}

        return dataclasses.asdict(self, dict_factory=without_empty_options)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Schema":
        """Returns the schema that `to_json` stored."""
        fields = {}
        for name, stored in content["fields"].items():
            tuples = {key: tuple(stored.get(key, ())) for key in ("shape", "words", "missing")}
            fields[name] = Field(**(stored | tuples))
        pixel_range = content.get("pixel_range")
        palette = content.get("legend")
        if palette:
            names, values, ignored, is_soft, ranges = MaskPalette(*palette)
            ranges = tuple((first, last, index) for first, last, index in ranges)
            palette = MaskPalette(tuple(names), tuple(values), ignored, is_soft, ranges)
        return cls(
            fields=fields,
            classes=tuple(content["classes"]),
            stored_labels=tuple(content["stored_labels"]),
            pixel_range=pixel_range and tuple(pixel_range),
            legend=palette,
            ids=tuple(content.get("ids", ())),
        )
