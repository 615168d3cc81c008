"""Making the index of a TFRecord file: as the file is written, or by checking all its records."""

import array
import collections
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from data_io.base.errors import BadExample
from data_io.base.limits import MAX_CLASSES
from data_io.images import depth, image_files
from data_io.schema import BOX_EDGES, BOX_LABEL, IMAGE, LABEL, Field
from data_io.sources import digests
from data_io.sources.tfrecord import examples, exif_boxes, framing
from data_io.sources.tfrecord.index import ARRAYS, Index, Shapes

# While a record is being packed, its values have the digest of its original image under this key.
# The key is never written into the record.
ORIGINAL_DIGEST = "\0digest"


class IndexBuilder:
    """Collects an index record by record, whether the file is being written or scanned."""

    def __init__(self, fields: Mapping[str, Field], text_key: str | None = None) -> None:
        """`text_key` is the key under which records name their labels, if they do."""
        self._fields = fields
        self._text_key = text_key
        self._label_field = fields.get(LABEL) or fields.get(BOX_LABEL)
        self._arrays = {name: array.array("Q" if name == "digests" else "q") for name in ARRAYS}
        self._digest = hashlib.sha256()
        self._label_places: dict[int | str, int] = {}
        self._label_counts: collections.Counter[int | str] = collections.Counter()
        self._label_texts: dict[int | str, str | None] = {}
        self._disputes: dict[int | str, list[Any]] = {}
        self._empty_boxes = 0

    def add(self, record: framing.Record, values: examples.Values) -> None:
        """Adds the file's next record, or raises BadExample and adds nothing if a label is bad."""
        labels = self._read_labels(values)
        if digests.has_image(self._fields):
            self._arrays["digests"].append(self._image_digest(values))
        self._arrays["offsets"].append(record.offset)
        self._arrays["numbers"].append(record.number)
        self._arrays["lengths"].append(len(record.payload) + framing.FRAMING_BYTES)
        self._digest.update(framing.checksum(record.payload))
        self._add_label_texts(labels, values)
        if LABEL in self._fields and labels:
            self._arrays["labels"].append(self._label_places[labels[0]])
        elif BOX_LABEL in self._fields:
            has_area = self._boxes_with_area(values)
            labels = [label for label, is_kept in zip(labels, has_area, strict=True) if is_kept]
            self._empty_boxes += int((~has_area).sum())
        self._label_counts.update(labels)

    def build(self, **other_fields: Any) -> Index:
        """Returns the index. `other_fields` are fields of `Index` that the caller has gathered."""
        return Index.from_arrays(
            {name: np.array(values) for name, values in self._arrays.items()},
            stored_labels=list(self._label_places),
            label_texts=[self._label_texts[label] for label in self._label_places],
            label_counts=[self._label_counts[label] for label in self._label_places],
            digest=self._digest.hexdigest()[:20],
            empty_boxes=self._empty_boxes,
            disputes=list(self._disputes.values()),
            **other_fields,
        )

    def _read_labels(self, values: examples.Values) -> list[int | str]:
        field = self._label_field
        if field is None or field.raw or field.kind or field.shape not in ((), (None,)):
            return []
        labels = list(values.get(field.key, ()))
        if field.dtype == "string":
            try:
                return [label.decode() for label in labels]
            except UnicodeDecodeError:
                raise BadExample(f"its '{field.key}' is not UTF-8 text") from None
        for label in labels:
            if not 0 <= label < MAX_CLASSES:
                raise BadExample(f"its label {label} is outside 0 to {MAX_CLASSES - 1:,}")
        return labels

    def _image_digest(self, values: examples.Values) -> int:
        (original_digest,) = values.get(ORIGINAL_DIGEST) or [None]
        return original_digest or digests.digest_bytes(values[self._fields[IMAGE].key][0])

    def _add_label_texts(self, labels: list[int | str], values: examples.Values) -> None:
        texts = [text.decode(errors="replace") for text in values.get(self._text_key or "", ())]
        for place, label in enumerate(labels):
            self._label_places.setdefault(label, len(self._label_places))
            text = texts[place] if len(texts) == len(labels) else None
            earlier_text = self._label_texts.get(label, text)
            if earlier_text and text and earlier_text != text:
                self._disputes[label] = [label, earlier_text, text]
            self._label_texts[label] = text if earlier_text == text else None

    def _boxes_with_area(self, values: examples.Values) -> np.ndarray:
        edges = [values.get(self._fields[edge].key, ()) for edge in BOX_EDGES]
        xmin, ymin, xmax, ymax = np.clip(edges, 0, 1)
        return (xmax > xmin) & (ymax > ymin)


class CheckedRecord(NamedTuple):
    """The content of a record that has passed `check_record`."""

    values: examples.Values
    dtypes: dict[str, str]
    graph_can_decode: bool  # Whether TensorFlow can decode its image, if it has one.


def check_record(
    record: framing.Record, fields: Mapping[str, Field], *, decode_images: bool
) -> CheckedRecord:
    """Parses a record on the host, and checks it against `fields`.

    Without `decode_images`, only the header of its image is read.

    Raises:
        BadExample: If the record is damaged, does not match the fields, or has a bad image.
    """
    if record.fault:
        raise BadExample(record.fault)
    values, dtypes = examples.deserialize(record.payload)
    examples.check(values, dtypes, fields)
    if not digests.has_image(fields):
        return CheckedRecord(values, dtypes, graph_can_decode=True)
    content = values[fields[IMAGE].key][0]
    image = image_files.load_image(content) if decode_images else image_files.open_header(content)
    return CheckedRecord(values, dtypes, image_files.graph_can_decode(image, content))


def scan_file(
    path: str, fields: Mapping[str, Field], text_key: str | None, *, decode_images: bool
) -> Index:
    """Reads and checks every record of a file, and returns the file's index."""
    compression = framing.compression_of(path) or ""
    builder = IndexBuilder(fields, text_key)
    good_records = 0
    faults = []
    turned = []
    extremes: list[int] = []
    needs_packing = None
    shapes: Shapes | None = None
    for record in framing.scan(path, compression):
        try:
            checked = check_record(record, fields, decode_images=decode_images)
            builder.add(record, checked.values)
        except BadExample as fault:
            faults.append((record.number, str(fault)))
            if compression and record.fault:
                needs_packing = "TensorFlow cannot step over damage in a compressed file"
            continue
        values = checked.values
        if digests.has_image(fields):
            extremes += depth.extremes(values[fields[IMAGE].key][0])
            if BOX_LABEL in fields:
                orientation = exif_boxes.orientation_of_boxes(values, fields)
                if orientation != exif_boxes.UPRIGHT:
                    turned.append([good_records, orientation])
        good_records += 1
        if not checked.graph_can_decode:
            needs_packing = f"TensorFlow cannot decode the image of record {record.number} upright"
        record_shapes = {key: [dtype, len(values[key])] for key, dtype in checked.dtypes.items()}
        if shapes is None or shapes == record_shapes:
            shapes = record_shapes
        else:
            shapes = merge_shapes(shapes, record_shapes)
    return builder.build(
        compression=compression,
        faults=faults,
        shapes=shapes or {},
        needs_packing=needs_packing,
        turned=turned,
        extremes=[min(extremes), max(extremes)] if extremes else [],
    )


def merge_shapes(first: Shapes, second: Shapes) -> Shapes:
    """Returns the shapes of two sets of records together. A key that is absent has no values."""
    merged = {}
    for key in sorted(first.keys() | second.keys()):
        dtype, count = first.get(key) or [second[key][0], 0]
        other_dtype, other_count = second.get(key) or [dtype, 0]
        merged[key] = [
            dtype if dtype == other_dtype else None,
            count if count == other_count else None,
        ]
    return merged
