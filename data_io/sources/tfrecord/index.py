"""The index of a TFRecord file: where each good record lies, and what one scan learnt of them."""

import dataclasses
import io
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from data_io.base import json_values
from data_io.base.errors import StorageError, UserError
from data_io.sources.tfrecord import index_entries
from data_io.storage import files, versioned

INDEX_VERSION = 3
SUFFIX = ".npz"
ENTRIES_SUFFIX = ".entries"
# Up to version 2, the .npz file had these arrays in place of a file of entries.
ARRAYS = ("offsets", "lengths", "numbers", "labels", "digests")
_MAX_ENTRIES_IN_MEMORY = 1 << 20

# Each key's [dtype, number of values], with None for whichever of the two varies between records.
Shapes = dict[str, list[Any]]


@dataclasses.dataclass
class Index:
    """What is known about one file's good records. The names of the fields are stored keys.

    Attributes:
        size: The number of good records.
        total_bytes: What they take, with their framing.
        has_labels: Whether each has one label, which its entry gives.
        has_digests: Whether each has an image, whose digest its entry gives. Not in version 1.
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
        entries: Each record's `index_entries.ENTRY`, if those are in memory.
        entries_path: The file that holds them, if there is one.
    """

    size: int
    total_bytes: int
    has_labels: bool
    has_digests: bool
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
    entries: np.ndarray | None = None
    entries_path: str | None = None

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], **facts: Any) -> "Index":
        """Takes the `ARRAYS`, of which the labels and the digests may be empty or missing."""
        entries = np.zeros(len(arrays["offsets"]), index_entries.ENTRY)
        known = [name for name in arrays if len(arrays[name]) == len(entries)]
        for name in known:
            entries[name.removesuffix("s")] = arrays[name]
        total_bytes = int(entries["length"].sum())
        return cls(
            len(entries),
            total_bytes,
            "labels" in known,
            "digests" in known,
            entries=entries,
            **facts,
        )

    @property
    def record_count(self) -> int:
        """The number of records in the file, good and bad."""
        return self.size + len(self.faults)

    def entries_at(self, places: np.ndarray | None = None) -> np.ndarray:
        """Returns the entries of these good records, or of all."""
        if self.entries is not None:
            return self.entries if places is None else self.entries[places]
        wanted = np.arange(self.size) if places is None else places
        return index_entries.load(str(self.entries_path), wanted)

    def in_memory(self) -> "Index":
        """Returns the index with all of its entries read."""
        return dataclasses.replace(self, entries=self.entries_at())

    def without(self, is_unwanted: np.ndarray) -> "Index":
        """Returns an index that leaves out the masked records. Each record must have one label."""
        entries = self.entries_at()
        kept = entries[~is_unwanted]
        kept_places, kept["label"] = np.unique(kept["label"], return_inverse=True)
        return dataclasses.replace(
            self,
            size=len(kept),
            total_bytes=int(kept["length"].sum()),
            stored_labels=[self.stored_labels[place] for place in kept_places],
            label_texts=[self.label_texts[place] for place in kept_places],
            label_counts=np.bincount(kept["label"]).tolist(),
            digest=json_values.json_digest([self.digest, entries["number"][is_unwanted].tolist()]),
            entries=kept,
            entries_path=None,
        )

    def save(self, path: str) -> None:
        """Writes the entries, and then an .npz file with the other fields as JSON in `facts`."""
        index_entries.save(entries_path_of(path), self.entries_at())
        facts = {name: value for name, value in vars(self).items() if "entries" not in name}
        facts_json = json.dumps({"version": INDEX_VERSION, **facts}).encode()
        buffer = io.BytesIO()
        np.savez_compressed(buffer, facts=np.frombuffer(facts_json, np.uint8))
        files.write_atomically(path, buffer.getvalue())

    @classmethod
    def load(cls, path: str) -> "Index":
        """Reads what `save` wrote, but not yet the entries.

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
                if version > 2:
                    return cls(entries_path=entries_path_of(path), **facts)
                names = [name for name in ARRAYS if version > 1 or name != "digests"]
                return cls.from_arrays({name: archive[name] for name in names}, **facts)
        except (UserError, StorageError):
            raise
        except Exception as error:  # A damaged zip file fails in many ways.
            raise index_entries.unreadable(path, error) from error


@dataclasses.dataclass(frozen=True)
class Shard:
    """A TFRecord file with its index."""

    path: str
    index: Index


def entries_path_of(index_path: str) -> str:
    return index_path.removesuffix(SUFFIX) + ENTRIES_SUFFIX


def are_small(indexes: Iterable[Index]) -> bool:
    """Whether all of their entries are best read at once, and kept in memory."""
    return sum(index.size for index in indexes) <= _MAX_ENTRIES_IN_MEMORY
