"""What an example holds."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from data_io.base.errors import UserError, abridged, suggest
from data_io.hints import Legend, PixelRange

Example = dict[str, Any]  # Values by field: of one example, or with a first axis of many.

# The names under which tasks find the usual fields, whatever the files call them.
IMAGE, LABEL, ID = "image", "label", "id"
GROUP = "group"
MASK, IGNORED = "mask", 255  # A PNG of class indexes, and the index of pixels that do not count.
BOX_EDGES = ("box_xmin", "box_ymin", "box_xmax", "box_ymax")  # Fractions of the upright image.
BOX_LABEL = "box_label"
BOX_FLAGS = ("box_crowd", "box_difficult")
PAD = "Pad them to one length, and give the padding no weight in the loss, with tasks.Weighted."
# How tables' text spells these, in lower case. An export knows them too.
GAP_WORDS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n")
NO = ("false", "no", "n", "f", "0", "0.0", "falsch", "nein", "faux", "non", "falso")
YES = ("true", "yes", "y", "t", "1", "1.0", "wahr", "ja", "vrai", "oui", "verdadero", "sí", "si")
_SINCE_VERSION_2 = {"pixel_range", "legend", "ids", "kind", "words"}
_FAMILIES = {
    "decimal_comma": "number",
    "time": "number",
    "code": "category",
    **dict.fromkeys(("day_first", "month_first", "year_first"), "date"),
}


def family_of(kind: str) -> str:
    """What a table's column holds, however it is spelt."""
    return _FAMILIES.get(kind, kind)


@dataclasses.dataclass(frozen=True)
class Field:
    dtype: str  # A NumPy name, or "string".
    shape: tuple[int | None, ...] = ()  # (None,) is a list of any length.
    key: str = ""  # Its name in a tf.train.Example.
    raw: bool = False  # Stored there as little-endian bytes.
    # Only of a table's column: how it was read. Its gaps are NaN, or empty text.
    kind: str = ""
    words: tuple[str, ...] = ()  # How a boolean column says no and yes.

    @property
    def family(self) -> str:
        return family_of(self.kind)

    @property
    def spec(self) -> tf.TensorSpec:
        return tf.TensorSpec(self.shape, self.dtype)

    def __str__(self) -> str:
        return f"{self.family or self.dtype}{list(self.shape) if self.shape else ''}"


@dataclasses.dataclass(frozen=True)
class Schema:
    fields: dict[str, Field] = dataclasses.field(default_factory=dict)
    classes: tuple[str, ...] = ()
    # How the files spell each class. Sources turn these into indexes of `classes`.
    stored_labels: tuple[int | str, ...] = ()
    pixel_range: PixelRange | None = None  # By which images of over 8 bits were scaled.
    legend: Legend | None = None  # Of the masks.
    ids: tuple[str, ...] = ()  # A table's columns that name its rows, selected or not.

    @property
    def is_table(self) -> bool:
        return any(field.kind for field in self.fields.values())

    @property
    def has_image_columns(self) -> bool:
        return any(field.kind == "image" for field in self.fields.values())

    def select(self, names: Iterable[str]) -> "Schema":
        wanted = list(names)
        for name in wanted:
            if name not in self.fields:
                if self.is_table:
                    raise UserError(
                        f"The table has no column '{name}'. {suggest(name, self.fields)}"
                    )
                raise UserError(
                    f"The data has no field '{name}'. It has: {abridged(self.fields)}. "
                    "Use one of those names, or other data."
                )
        return dataclasses.replace(self, fields={name: self.fields[name] for name in wanted})

    @property
    def label_field(self) -> str | None:
        """The field that indexes `classes`: by its name, or as the only one that could."""
        named = [name for name in (LABEL, BOX_LABEL) if name in self.fields]
        whole = [n for n, f in self.fields.items() if "int" in f.dtype and f.shape in ((), (1,))]
        if named or len(whole) == 1:
            return (named or whole)[0]
        return None

    def to_json(self) -> dict[str, Any]:
        """Without what later versions have added, where that is not needed."""

        def needed(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {name: x for name, x in pairs if x or name not in _SINCE_VERSION_2}

        return dataclasses.asdict(self, dict_factory=needed)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Schema":
        fields = {
            name: Field(**field | {key: tuple(field.get(key, ())) for key in ("shape", "words")})
            for name, field in content["fields"].items()
        }
        scale = content.get("pixel_range") and tuple(content["pixel_range"])
        if legend := content.get("legend"):
            legend = Legend(tuple(legend[0]), tuple(legend[1]), *legend[2:])
        labels = tuple(content["classes"]), tuple(content["stored_labels"])
        return cls(fields, *labels, scale, legend, tuple(content.get("ids", ())))
