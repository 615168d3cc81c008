"""Recognising the fields and class names of other people's TFRecords."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence

from data_io.base.errors import UserError, abridged
from data_io.base.typed import Count, check_fields
from data_io.schema import BOX_EDGES, BOX_FLAGS, BOX_LABEL, ID, IMAGE, LABEL, Field
from data_io.sources.tfrecord.classes import class_files, class_names
from data_io.sources.tfrecord.index import Index

# ImageNet and TF-slim, then Kaggle and TFDS. `pack` writes the first of each.
IMAGE_KEYS = ("image/encoded", "image", "image_raw")
LABEL_KEYS = ("image/class/label", "label", "class", "target")
ID_KEYS = ("image/filename", "image/source_id", "id", "image_name", "file_name")
LABEL_TEXT_KEY, BOX_TEXT_KEY = "image/class/text", "image/object/class/text"
MASK_KEY = "image/segmentation/class/encoded"  # As DeepLab and Model Garden have it.
BOX_FIELDS = {
    **{name: Field("float32", (None,), f"image/object/bbox/{name[4:]}") for name in BOX_EDGES},
    BOX_LABEL: Field("int64", (None,), "image/object/class/label"),
    BOX_FLAGS[0]: Field("int64", (None,), "image/object/is_crowd"),
    BOX_FLAGS[1]: Field("int64", (None,), "image/object/difficult"),
}


@dataclasses.dataclass(frozen=True)
class RecordFields:
    """The keys of TFRecords whose schema is not recognised. Other keys keep their own names."""

    image: str | None = None
    label: str | None = None
    id: str | None = None
    first_label: int | None = None  # The stored number of the first class.
    classes: Sequence[str | int] | None = None
    images: bool = True  # False for records that hold no image.
    image_shape: Sequence[Count] | None = None  # Of pixels that are stored as plain numbers.

    def __post_init__(self) -> None:
        check_fields(self)


def recognise(path: str, dtypes: Mapping[str, str], mapping: RecordFields) -> dict[str, Field]:
    """The image, label, box and id fields, from the keys that the first records have."""
    found = abridged((f"'{key}' ({dtype})" for key, dtype in sorted(dtypes.items())), 40)
    for given in (mapping.image, mapping.label, mapping.id):
        if given and given not in dtypes:
            raise UserError(f"{path} has no field '{given}'. Map one of these instead: {found}.")
    keys = IMAGE_KEYS if mapping.images else IMAGE_KEYS[:2]
    image = mapping.image or next((k for k in keys if dtypes.get(k) == "string"), None)
    if (
        image is None
        and mapping.images
        and not (image := next((k for k in IMAGE_KEYS if k in dtypes), None))
    ):
        raise UserError(f"{path} has an unknown schema, with fields {found}. {advice(dtypes)}")
    fields = {IMAGE: Field("string", (), image)} if image else {}
    label = mapping.label or next((k for k in LABEL_KEYS if k in dtypes), None)
    if mapping.label in (None, BOX_TEXT_KEY) and has_boxes(dtypes):
        fields |= BOX_FIELDS
        if (
            mapping.label or BOX_FIELDS[BOX_LABEL].key not in dtypes
        ):  # Some writers store only the names.
            fields[BOX_LABEL] = Field("string", (None,), BOX_TEXT_KEY)
    elif label and dtypes[label] != "float32" and (image or mapping.label):
        fields[LABEL] = Field(dtypes[label], (), label)
    if name := mapping.id or next((k for k in ID_KEYS if k in dtypes), None):
        fields[ID] = Field(dtypes[name], (), name)
    return fields


def has_boxes(keys: Iterable[str]) -> bool:
    return any(key.startswith("image/object/bbox/") for key in keys)


def advice(dtypes: Mapping[str, str]) -> str:
    """The gin mapping to paste, with the likeliest keys filled in."""

    def likeliest(dtype: str, words: str) -> str:
        keys = sorted(key for key in dtypes if dtypes[key] == dtype)
        return next((key for key in keys if re.search(words, key.lower())), (keys or ["KEY"])[0])

    return (
        "Say which is which, in the gin file or with --gin_bindings:\n"
        f"  RecordFields.image = {likeliest('string', 'im|jp|png|pic|pho|raw|enc')!r}\n"
        f"  RecordFields.label = {likeliest('int64', 'lab|cla|cat|tar|^y')!r}\n"
        "For records without images: RecordFields.images = False"
    )


def name_classes(
    folder: str,
    fields: Mapping[str, Field],
    indexes: Sequence[Index],
    mapping: RecordFields,
    name_files: Sequence[str] | None = None,
    cross_checks: bool = True,
) -> dict[int | str, str]:
    """Each stored label's name, in class order. It may lack labels that the records use."""
    if not (
        texts := class_names.from_records(folder, indexes, cross_checks and not mapping.classes)
    ):
        return {}
    if not (numbers := [label for label in texts if isinstance(label, int)]):
        return class_names.of_strings(folder, texts, mapping.classes)
    if mapping.classes:
        return class_names.numbered(list(map(str, mapping.classes)), mapping.first_label, numbers)
    paths = class_files.beside(folder, []) if name_files is None or not cross_checks else name_files
    file = class_files.declared(paths, compares=cross_checks)
    return class_names.of_numbers(folder, fields, texts, mapping.first_label, file, cross_checks)
