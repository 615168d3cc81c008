"""Recognising which keys of other people's TFRecords hold the image, label, boxes and id."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Literal

from data_io.base.errors import UserError, abridged
from data_io.base.typed import PositiveInt, check_fields
from data_io.schema import BOX_EDGES, BOX_FLAGS, BOX_LABEL, ID, IMAGE, LABEL, MASK, Field

# The keys of ImageNet and TF-slim, then of Kaggle, TFDS and FiftyOne. `pack` writes the first.
IMAGE_KEYS = ("image/encoded", "image", "image_raw", "image_bytes")
LABEL_KEYS = ("image/class/label", "label", "class", "target")
ID_KEYS = ("image/filename", "image/source_id", "id", "image_name", "file_name")
LABEL_TEXT_KEY = "image/class/text"
BOX_TEXT_KEY = "image/object/class/text"
MASK_KEY = "image/segmentation/class/encoded"  # As DeepLab and Model Garden have it.
_BOX_PREFIX = "image/object/bbox/"
BOX_FIELDS = {
    **{
        edge: Field("float32", (None,), _BOX_PREFIX + edge.removeprefix("box_"))
        for edge in BOX_EDGES
    },
    BOX_LABEL: Field("int64", (None,), "image/object/class/label"),
    BOX_FLAGS[0]: Field("int64", (None,), "image/object/is_crowd"),
    BOX_FLAGS[1]: Field("int64", (None,), "image/object/difficult"),
}
# The keys that SSD-TensorFlow and the Open Images converter use in place of those above.
_OTHER_BOX_KEYS = {
    BOX_LABEL: "image/object/bbox/label",
    BOX_FLAGS[0]: "image/object/group_of",
    BOX_FLAGS[1]: "image/object/bbox/difficult",
}
_BOX_TEXT_KEYS = (BOX_TEXT_KEY, "image/object/bbox/label_text")
_MAX_KEYS_LISTED = 40


@dataclasses.dataclass(frozen=True)
class RecordFields:
    """Says how to read TFRecords whose schema is not recognised. Other keys keep their own names.

    Attributes:
        image: The key of the image.
        label: The key of the label, or of a mask that is stored as a PNG.
        id: The key of the example's name.
        first_label: The stored number of the first class.
        classes: The names of the classes, in order.
        images: False for records that hold no image.
        image_shape: The shape of pixels that are stored as plain numbers.
        image_dtype: The type of pixels that are stored as raw bytes.
    """

    image: str | None = None
    label: str | None = None
    id: str | None = None
    first_label: int | None = None
    classes: Sequence[str | int] | None = None
    images: bool = True
    image_shape: Sequence[PositiveInt] | None = None
    image_dtype: (
        Literal["uint16", "int16", "float16", "int32", "float32", "int64", "float64"] | None
    ) = None

    def __post_init__(self) -> None:
        check_fields(self)


def recognise_fields(
    path: str, dtypes: Mapping[str, str], mapping: RecordFields
) -> dict[str, Field]:
    """Returns the image, label, box, mask and id fields of records with these keys and dtypes.

    Raises:
        UserError: If a key of `mapping` is absent, or an image is expected and none is recognised.
    """
    for key in (mapping.image, mapping.label, mapping.id):
        if key and key not in dtypes:
            raise UserError(
                f"{path} has no field '{key}'. Map one of these instead: {_list_keys(dtypes)}."
            )
    fields = {}
    image_key = _find_image_key(path, dtypes, mapping)
    if image_key:
        fields[IMAGE] = Field("string", (), image_key)
    label_key = mapping.label or _first_present(LABEL_KEYS, dtypes)
    has_boxes = any(key.startswith(_BOX_PREFIX) for key in dtypes)
    # ImageNet's records give the class of the image, and boxes for only some of the images.
    if label_key in LABEL_KEYS and not any(key.startswith("image/object/class/") for key in dtypes):
        has_boxes = False
    if has_boxes and mapping.label in (None, *_BOX_TEXT_KEYS):
        fields |= _box_fields(dtypes, mapping.label)
    elif label_key and dtypes[label_key] != "float32" and (image_key or mapping.label):
        fields[LABEL] = Field(dtypes[label_key], (), label_key)
    if image_key and dtypes.get(MASK_KEY) == "string":
        fields[MASK] = Field("string", (), MASK_KEY)
    if id_key := mapping.id or _first_present(ID_KEYS, dtypes):
        fields[ID] = Field(dtypes[id_key], (), id_key)
    return fields


def text_key(fields: Mapping[str, Field]) -> str:
    """Returns the key under which records with these fields may name their labels."""
    if BOX_LABEL not in fields:
        return LABEL_TEXT_KEY
    return _BOX_TEXT_KEYS[1] if fields[BOX_LABEL].key.startswith(_BOX_PREFIX) else BOX_TEXT_KEY


def _box_fields(dtypes: Mapping[str, str], label_key: str | None) -> dict[str, Field]:
    fields = dict(BOX_FIELDS)
    for name, key in _OTHER_BOX_KEYS.items():
        if key in dtypes and fields[name].key not in dtypes:
            fields[name] = Field("int64", (None,), key)
    if fields[BOX_LABEL].key not in dtypes:  # Some writers store only the names.
        label_key = label_key or _first_present(_BOX_TEXT_KEYS, dtypes)
    if label_key:
        fields[BOX_LABEL] = Field("string", (None,), label_key)
    return fields


def _find_image_key(path: str, dtypes: Mapping[str, str], mapping: RecordFields) -> str | None:
    if mapping.image:
        return mapping.image
    # Where the user expects no images, `image_raw` is an ordinary field.
    for key in IMAGE_KEYS if mapping.images else IMAGE_KEYS[:2]:
        if dtypes.get(key) == "string":
            return key
    if not mapping.images:
        return None
    if pixel_list_key := _first_present(IMAGE_KEYS, dtypes):
        return pixel_list_key
    raise UserError(
        f"{path} has an unknown schema, with fields {_list_keys(dtypes)}. "
        f"{_suggest_mapping(dtypes)}"
    )


def _first_present(keys: Sequence[str], dtypes: Mapping[str, str]) -> str | None:
    return next((key for key in keys if key in dtypes), None)


def _list_keys(dtypes: Mapping[str, str]) -> str:
    descriptions = (f"'{key}' ({dtype})" for key, dtype in sorted(dtypes.items()))
    return abridged(descriptions, _MAX_KEYS_LISTED)


def _suggest_mapping(dtypes: Mapping[str, str]) -> str:
    """Returns gin bindings to paste, with the likeliest keys filled in."""

    def likeliest_key(pattern: str) -> str:
        keys = (key for key in sorted(dtypes) if dtypes[key] != "float32")
        return next((key for key in keys if re.search(pattern, key.lower())), "KEY")

    return (
        "Say which is which, in the gin file or with --gin_bindings:\n"
        f"  RecordFields.image = {likeliest_key('^im(g|age)?s?$|jp|png|pic|pho|raw|enc|data')!r}\n"
        f"  RecordFields.label = {likeliest_key('lab|cla|cat|tar|^y')!r}\n"
        "For records without images: RecordFields.images = False"
    )
