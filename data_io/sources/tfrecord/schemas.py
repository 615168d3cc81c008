"""Recognising which keys of other people's TFRecords hold the image, label, boxes and id."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence

from data_io.base.errors import UserError, abridged
from data_io.base.typed import PositiveInt, check_fields
from data_io.schema import BOX_EDGES, BOX_FLAGS, BOX_LABEL, ID, IMAGE, LABEL, Field

# The keys of ImageNet and TF-slim, then those of Kaggle and TFDS. `pack` writes the first of each.
IMAGE_KEYS = ("image/encoded", "image", "image_raw")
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
_MAX_KEYS_LISTED = 40


@dataclasses.dataclass(frozen=True)
class RecordFields:
    """Says how to read TFRecords whose schema is not recognised. Other keys keep their own names.

    Attributes:
        image: The key of the image.
        label: The key of the label.
        id: The key of the example's name.
        first_label: The stored number of the first class.
        classes: The names of the classes, in order.
        images: False for records that hold no image.
        image_shape: The shape of pixels that are stored as plain numbers.
    """

    image: str | None = None
    label: str | None = None
    id: str | None = None
    first_label: int | None = None
    classes: Sequence[str | int] | None = None
    images: bool = True
    image_shape: Sequence[PositiveInt] | None = None

    def __post_init__(self) -> None:
        check_fields(self)


def recognise_fields(
    path: str, dtypes: Mapping[str, str], mapping: RecordFields
) -> dict[str, Field]:
    """Returns the image, label, box and id fields that records with these keys have.

    Args:
        path: The file, for messages.
        dtypes: The dtype of each key that the records have.
        mapping: What the user has said about the keys.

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
    if mapping.label in (None, BOX_TEXT_KEY) and has_boxes(dtypes):
        fields |= BOX_FIELDS
        has_numbers = BOX_FIELDS[BOX_LABEL].key in dtypes  # Some writers store only the names.
        if mapping.label or not has_numbers:
            fields[BOX_LABEL] = Field("string", (None,), BOX_TEXT_KEY)
    elif label_key and dtypes[label_key] != "float32" and (image_key or mapping.label):
        fields[LABEL] = Field(dtypes[label_key], (), label_key)
    if id_key := mapping.id or _first_present(ID_KEYS, dtypes):
        fields[ID] = Field(dtypes[id_key], (), id_key)
    return fields


def has_boxes(keys: Iterable[str]) -> bool:
    """Returns whether any of the keys is a box's edge, as the Object Detection API names them."""
    return any(key.startswith(_BOX_PREFIX) for key in keys)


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

    def likeliest_key(dtype: str, pattern: str) -> str:
        keys = sorted(key for key in dtypes if dtypes[key] == dtype)
        matching = [key for key in keys if re.search(pattern, key.lower())]
        return (matching or keys or ["KEY"])[0]

    return (
        "Say which is which, in the gin file or with --gin_bindings:\n"
        f"  RecordFields.image = {likeliest_key('string', 'im|jp|png|pic|pho|raw|enc')!r}\n"
        f"  RecordFields.label = {likeliest_key('int64', 'lab|cla|cat|tar|^y')!r}\n"
        "For records without images: RecordFields.images = False"
    )
