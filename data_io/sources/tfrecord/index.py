"""Where each good record of a TFRecord file lies, and what one scan learnt about them."""

import array
import collections
import dataclasses
import hashlib
import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from data_io import images
from data_io.base.errors import BadExample, StorageError, UserError
from data_io.base.limits import MAX_CLASSES
from data_io.images import depth
from data_io.schema import BOX_EDGES, BOX_LABEL, IMAGE, LABEL, Field
from data_io.sources import digests
from data_io.sources.tfrecord import examples, exif_boxes, framing
from data_io.storage import files

INDEX_VERSION = 2
ORIGINAL_DIGEST = "\0digest"  # Beside the values of a record that is being packed, not in it.
_ARRAYS = ("offsets", "lengths", "numbers", "labels", "digests")


@dataclasses.dataclass
class Index:
    offsets: np.ndarray
    lengths: np.ndarray  # With the framing.
    numbers: np.ndarray  # Each record's number in the file, which counts the bad ones too.
    labels: np.ndarray  # Places in `stored_labels`. Empty unless each record has one label.
    stored_labels: list[int | str]
    label_texts: list[str | None]  # What the records call each of them, if they agree.
    label_counts: list[int]
    digest: str
    compression: str = ""
    faults: list[tuple[int, str]] = dataclasses.field(default_factory=list)
    shapes: dict[str, list[Any]] = dataclasses.field(default_factory=dict)  # key: [dtype, count]
    needs_packing: str | None = None  # Why TensorFlow cannot read this file as it is.
    empty_boxes: int = 0
    disputes: list[Any] = dataclasses.field(default_factory=list)  # A label, and two of its texts.
    turned: list[Any] = dataclasses.field(
        default_factory=list
    )  # See `turning`: [nth, orientation].
    extremes: list[int] = dataclasses.field(default_factory=list)  # Of pixels with over 8 bits.
    # Of each record's image, before `pack` changed it. Empty without images, and in version 1.
    digests: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))

    def without(self, unwanted: np.ndarray) -> "Index":
        """Leaves out the records of a mask. For files with one label a record."""
        used, labels = np.unique(self.labels[~unwanted], return_inverse=True)
        return dataclasses.replace(
            self,
            offsets=self.offsets[~unwanted],
            lengths=self.lengths[~unwanted],
            numbers=self.numbers[~unwanted],
            labels=labels,
            digests=self.digests[~unwanted] if len(self.digests) else self.digests,
            stored_labels=[self.stored_labels[place] for place in used],
            label_texts=[self.label_texts[place] for place in used],
            label_counts=np.bincount(labels).tolist(),
            digest=files.digest([self.digest, self.numbers[unwanted].tolist()]),
        )

    def save(self, path: str) -> None:
        facts = {name: value for name, value in vars(self).items() if name not in _ARRAYS}
        text = json.dumps({"version": INDEX_VERSION, **facts}).encode()
        buffer = io.BytesIO()
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        np.savez_compressed(buffer, facts=np.frombuffer(text, np.uint8), **arrays)
        files.write_atomically(path, buffer.getvalue())

    @classmethod
    def load(cls, path: str) -> "Index":
        try:
            with np.load(io.BytesIO(files.read_bytes(path)), allow_pickle=False) as archive:
                if damaged := archive.zip.testzip():
                    raise ValueError(f"{damaged} does not match its checksum")
                facts = json.loads(archive["facts"].tobytes())
                version = facts.pop("version")
                files.require_version(path, version, INDEX_VERSION)
                names = [name for name in _ARRAYS if version > 1 or name != "digests"]
                return cls(**{name: archive[name] for name in names}, **facts)
        except (UserError, StorageError):
            raise
        except Exception as error:  # A damaged zip file fails in many ways.
            raise UserError(f"The index {path} is unreadable ({error}). Pack again.") from error


@dataclasses.dataclass(frozen=True)
class Shard:
    path: str
    index: Index


class IndexBuilder:
    """Collects an index record by record, for the packer and the scanner alike."""

    def __init__(self, fields: Mapping[str, Field], text_key: str | None = None) -> None:
        self._fields, self._text_key = fields, text_key
        self._label = fields.get(LABEL) or fields.get(BOX_LABEL)
        self._columns = {name: array.array("q") for name in _ARRAYS} | {"digests": array.array("Q")}
        self._places: dict[int | str, int] = {}
        self._counts: collections.Counter[int | str] = collections.Counter()
        self._texts: dict[int | str, str | None] = {}
        self._digest = hashlib.sha256()
        self._empty_boxes = 0
        self._disputes: dict[int | str, list[Any]] = {}

    def add(self, record: framing.Record, values: examples.Values) -> None:
        labels = self._labels(values)
        if digests.has_image(self._fields):
            (original,) = values.get(ORIGINAL_DIGEST) or [None]
            image = values[self._fields[IMAGE].key][0]
            self._columns["digests"].append(original or digests.of_bytes(image))
        self._columns["offsets"].append(record.offset)
        self._columns["numbers"].append(record.number)
        framed = framing.HEADER_BYTES + len(record.payload) + framing.FOOTER_BYTES
        self._columns["lengths"].append(framed)
        self._digest.update(framing.checksum(record.payload))
        texts = [text.decode(errors="replace") for text in values.get(self._text_key or "", ())]
        for nth, label in enumerate(labels):
            self._places.setdefault(label, len(self._places))
            text = texts[nth] if len(texts) == len(labels) else None
            if (first := self._texts.get(label)) and text and first != text:
                self._disputes[label] = [label, first, text]
            self._texts[label] = text if self._texts.get(label, text) == text else None
        if LABEL in self._fields and labels:
            self._columns["labels"].append(self._places[labels[0]])
        elif BOX_LABEL in self._fields:
            edges = np.clip([values.get(self._fields[e].key, ()) for e in BOX_EDGES], 0, 1)
            has_area = (edges[2] > edges[0]) & (edges[3] > edges[1])
            labels = [label for label, keep in zip(labels, has_area, strict=True) if keep]
            self._empty_boxes += int((~has_area).sum())
        self._counts.update(labels)

    def _labels(self, values: examples.Values) -> list[int | str]:
        if self._label is None or self._label.raw or self._label.kind:
            return []
        if self._label.shape not in ((), (None,)):
            return []
        labels = list(values.get(self._label.key, ()))
        if self._label.dtype == "string":
            try:
                return [label.decode() for label in labels]
            except UnicodeDecodeError:
                raise BadExample(f"its '{self._label.key}' is not UTF-8 text") from None
        for label in labels:
            if not 0 <= label < MAX_CLASSES:
                raise BadExample(f"its label {label} is outside 0 to {MAX_CLASSES - 1:,}")
        return labels

    def build(self, **facts: Any) -> Index:
        facts |= {name: np.array(column) for name, column in self._columns.items()}
        return Index(
            stored_labels=list(self._places),
            label_texts=[self._texts[label] for label in self._places],
            label_counts=[self._counts[label] for label in self._places],
            digest=self._digest.hexdigest()[:20],
            empty_boxes=self._empty_boxes,
            disputes=list(self._disputes.values()),
            **facts,
        )


def check_record(
    record: framing.Record, fields: Mapping[str, Field], decode_images: bool
) -> tuple[examples.Values, dict[str, str], bool]:
    """Its values, their dtypes, and whether the graph can decode it. Or BadExample."""
    if record.fault:
        raise BadExample(record.fault)
    values, dtypes = examples.deserialize(record.payload)
    examples.check(values, dtypes, fields)
    if not digests.has_image(fields):
        return values, dtypes, True
    content = values[fields[IMAGE].key][0]
    image = images.load(content) if decode_images else images.open_header(content)
    return values, dtypes, images.graph_can_decode(image, content)


def scan_file(
    path: str, fields: Mapping[str, Field], text_key: str | None, decode_images: bool
) -> Index:
    """Reads every record once, checking it against `fields`."""
    compression = framing.compression_of(path) or ""
    builder = IndexBuilder(fields, text_key)
    faults, needs_packing, turned, extremes, kept = [], None, [], list[int](), 0
    shapes: dict[str, list[Any]] | None = None
    for record in framing.scan(path, compression):
        try:
            values, dtypes, decodable = check_record(record, fields, decode_images)
            builder.add(record, values)
        except BadExample as fault:
            faults.append((record.number, str(fault)))
            if compression and record.fault:
                needs_packing = "TensorFlow cannot step over damage in a compressed file"
            continue
        if digests.has_image(fields):
            extremes += depth.extremes(values[fields[IMAGE].key][0])
            if (
                BOX_LABEL in fields
                and (turn := exif_boxes.orientation_of_boxes(values, fields)) > 1
            ):
                turned.append([kept, turn])
        kept += 1
        if not decodable:
            needs_packing = f"TensorFlow cannot decode the image of record {record.number} upright"
        seen = {key: [dtype, len(values[key])] for key, dtype in dtypes.items()}
        shapes = seen if shapes in (None, seen) else merge_shapes(shapes or {}, seen)
    return builder.build(
        compression=compression,
        faults=faults,
        shapes=shapes or {},
        needs_packing=needs_packing,
        turned=turned,
        extremes=[min(extremes), max(extremes)] if extremes else [],
    )


def merge_shapes(a: dict[str, list[Any]], b: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Each key's [dtype, count], with None for whichever of the two varies."""
    merged = {}
    for key in sorted(a.keys() | b.keys()):
        first, second = a.get(key) or [b[key][0], 0], b.get(key) or [a[key][0], 0]
        merged[key] = [x if x == y else None for x, y in zip(first, second, strict=True)]
    return merged
