"""The index of a TFRecord file: where each good record lies, and what one scan learnt of them."""

import array
import collections
import dataclasses
import hashlib
import io
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from data_io.base import json_values
from data_io.base.errors import BadExample, StorageError, UserError
from data_io.base.limits import MAX_CLASSES
from data_io.images import depth, image_files
from data_io.schema import BOX_EDGES, BOX_LABEL, IMAGE, LABEL, Field
from data_io.sources import digests
from data_io.sources.tfrecord import examples, exif_boxes, framing
from data_io.storage import files, versioned

INDEX_VERSION = 2
# While a record is being packed, its values have the digest of its original image under this key.
# The key is never written into the record.
ORIGINAL_DIGEST = "\0digest"
_ARRAYS = ("offsets", "lengths", "numbers", "labels", "digests")

# Each key's [dtype, number of values], with None for whichever of the two varies between records.
Shapes = dict[str, list[Any]]


@dataclasses.dataclass
class Index:
    """What is known about one file's good records. The names of the fields are stored keys.

    Attributes:
        offsets: Where each record starts, in the uncompressed stream.
        lengths: Each record's size, with its framing.
        numbers: Each record's number in the file, which counts the bad records too.
        labels: Each record's place in `stored_labels`. Empty unless each record has one label.
        stored_labels: The distinct labels, as the records spell them.
        label_texts: What the records call each of those labels, or None if they do not agree.
        label_counts: How many records, or boxes, have each of those labels.
        digest: A hash of all the records.
        compression: '', 'GZIP' or 'ZLIB'.
        faults: (number, cause) for each bad record.
        shapes: The dtype and the number of values of each key.
        needs_packing: Why TensorFlow cannot read this file as it is, if it cannot.
        empty_boxes: How many boxes have no area.
        disputes: [label, one text, another text] for each label that the records name in two ways.
        turned: [place, EXIF orientation] for each record whose boxes must be turned upright.
        extremes: The least and the greatest pixel of the images that have over 8 bits, if any.
        digests: The digest of each record's image, before `pack` changed it. Empty if there are no
            images, and in an index of version 1.
    """

    offsets: np.ndarray
    lengths: np.ndarray
    numbers: np.ndarray
    labels: np.ndarray
    stored_labels: list[int | str]
    label_texts: list[str | None]
    label_counts: list[int]
    digest: str
    compression: str = ""
    faults: list[tuple[int, str]] = dataclasses.field(default_factory=list)
    shapes: Shapes = dataclasses.field(default_factory=dict)
    needs_packing: str | None = None
    empty_boxes: int = 0
    disputes: list[Any] = dataclasses.field(default_factory=list)
    turned: list[Any] = dataclasses.field(default_factory=list)
    extremes: list[int] = dataclasses.field(default_factory=list)
    digests: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))

    @property
    def record_count(self) -> int:
        """The number of records in the file, good and bad."""
        return len(self.offsets) + len(self.faults)

    def without(self, is_unwanted: np.ndarray) -> "Index":
        """Returns an index that leaves out the masked records. Each record must have one label."""
        is_kept = ~is_unwanted
        kept_places, labels = np.unique(self.labels[is_kept], return_inverse=True)
        return dataclasses.replace(
            self,
            offsets=self.offsets[is_kept],
            lengths=self.lengths[is_kept],
            numbers=self.numbers[is_kept],
            labels=labels,
            digests=self.digests[is_kept] if len(self.digests) else self.digests,
            stored_labels=[self.stored_labels[place] for place in kept_places],
            label_texts=[self.label_texts[place] for place in kept_places],
            label_counts=np.bincount(labels).tolist(),
            digest=json_values.json_digest([self.digest, self.numbers[is_unwanted].tolist()]),
        )

    def save(self, path: str) -> None:
        """Writes an .npz file of the arrays, with the other fields as JSON in the array `facts`."""
        facts = {name: value for name, value in vars(self).items() if name not in _ARRAYS}
        facts_json = json.dumps({"version": INDEX_VERSION, **facts}).encode()
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        buffer = io.BytesIO()
        np.savez_compressed(buffer, facts=np.frombuffer(facts_json, np.uint8), **arrays)
        files.write_atomically(path, buffer.getvalue())

    @classmethod
    def load(cls, path: str) -> "Index":
        """Reads what `save` wrote.

        Raises:
            UserError: If the file is missing, damaged or of a newer version.
        """
        try:
            with np.load(io.BytesIO(files.read_bytes(path)), allow_pickle=False) as archive:
                if damaged := archive.zip.testzip():
                    raise ValueError(f"{damaged} does not match its checksum")
                facts = json.loads(archive["facts"].tobytes())
                version = facts.pop("version")
                versioned.require_version(path, version, INDEX_VERSION)
                names = [name for name in _ARRAYS if version > 1 or name != "digests"]
                return cls(**{name: archive[name] for name in names}, **facts)
        except (UserError, StorageError):
            raise
        except Exception as error:  # A damaged zip file fails in many ways.
            raise UserError(f"The index {path} is unreadable ({error}). Pack again.") from error


@dataclasses.dataclass(frozen=True)
class Shard:
    """A TFRecord file with its index."""

    path: str
    index: Index


class IndexBuilder:
    """Collects an index record by record, whether the file is being written or scanned."""

    def __init__(self, fields: Mapping[str, Field], text_key: str | None = None) -> None:
        """`text_key` is the key under which records name their labels, if they do."""
        self._fields = fields
        self._text_key = text_key
        self._label_field = fields.get(LABEL) or fields.get(BOX_LABEL)
        self._arrays = {name: array.array("Q" if name == "digests" else "q") for name in _ARRAYS}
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
        other_fields |= {name: np.array(values) for name, values in self._arrays.items()}
        return Index(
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
