"""What a source may add to `Source`, where its storage can do better than the default.

A member is found by its name, so a source need not inherit these classes, and `super()` reaches the
default all the same. To use a member of any source, write `with_defaults(source, Protocol).member`,
or call one of the functions at the end of this module.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from data_io.base.errors import BadExample, UserError
from data_io.base.limits import MAX_LISTED_RECORDS
from data_io.base.optional import with_defaults
from data_io.schema import Example, Field, Schema
from data_io.sources.sizes import ReadSizes
from data_io.sources.tfrecord.examples import Values, to_values

Indexes = Sequence[int] | np.ndarray
IMAGE_HASHES = "image/perceptual_hash"


class Storage:
    """What a source's files are like, and the shortcuts that they allow."""

    compressed = False  # If so, shuffled reads are slow.
    joins_reads = False  # If so, neighbours that are asked for together cost one read.

    def read_at_once(self, indexes: np.ndarray) -> Example | None:
        """Returns a few examples as `read` gives them, or None if that would take a dataset."""
        return None

    def unlisted_parts(self) -> Mapping[str, Callable[[], Any]]:
        """Returns nothing, unless there are too many examples to keep a value for each.

        It then returns them in parts: by a digest of each part, a function that opens it.
        """
        return {}

    def storage(self) -> dict[str, Any]:
        """Returns what `lockstep inspect` says about the files."""
        return {}

    def followed_by(self, others: Sequence[Any]) -> Any:
        """Returns one source of these examples, then those of other splits of the same data.

        Raises:
            UserError: If splits of this storage cannot be joined.
        """
        raise UserError("Training on several splits needs packed data. Run `lockstep pack` first.")


class Packable:
    """How `lockstep pack` copies a source's examples into TFRecords."""

    needs_packing: str | None = None  # Why `read` cannot serve the examples, though `stored` can.

    @property
    def stored_schema(self: Any) -> Schema:
        """The schema of the values that `stored` yields."""
        fields = {name: _stored_field(name, field) for name, field in self.schema.fields.items()}
        return dataclasses.replace(self.schema, fields=fields, stored_labels=())

    def stored(
        self: Any, indexes: Indexes | None = None
    ) -> Iterator[tuple[int, Values | BadExample]]:
        """Yields (index, the example as `pack` would store it), for indexes in rising order."""
        schema = stored_schema(self)
        for chunk_indexes, chunk in self.scan(indexes):
            yield from zip(chunk_indexes.tolist(), to_values(chunk, schema), strict=True)


class ClassCounts:
    """For a source that can count its classes without reading its examples."""

    def class_counts(self: Any) -> dict[str, int]:
        """Returns the number of examples, or of boxes, in each class, by the class's name.

        A label past the last class is named by its number.
        """
        names = dict(enumerate(self.schema.classes))
        counts: collections.Counter[int] = collections.Counter()
        if field := self.schema.label_field:
            for _, chunk in self.select([field]).scan():
                counts.update(np.hstack(list(chunk[field])).tolist())
        labels = sorted(names.keys() | counts.keys())
        return {names.get(label, str(label)): counts[label] for label in labels}


class Grouped:
    """For a source whose examples form groups that must each stay in one split."""

    known_groups: np.ndarray | None = None  # Set by `groups.with_group_numbers`.
    known_metadata: Mapping[str, np.ndarray] | None = None  # Set by `groups.with_metadata`.

    def group_numbers(self) -> np.ndarray | None:
        """Returns a uint64 for each example, equal within a group, or None if there are none."""
        return with_defaults(self, Grouped).known_groups

    def metadata(self) -> Mapping[str, np.ndarray]:
        """Returns values for each example that are not fields, and in which groups may be found.

        They are `IMAGE_HASHES`, and a list's unused columns: dates in seconds, and others as bytes.
        """
        return with_defaults(self, Grouped).known_metadata or {}


class Columnar:
    """For a source that keeps each field apart, as a table or a folder of arrays does."""

    # If not, `len` may fail until fields that belong together have been selected.
    has_one_length = True

    def fields_in_step_with(self: Any, field: str) -> list[str]:
        """Returns the fields that can be read together with `field`."""
        return list(self.schema.fields)

    def row_numbers(self, indexes: np.ndarray) -> np.ndarray:
        """Returns where these examples stand in the user's data, which may hold skipped rows."""
        return indexes


PROTOCOLS = (ReadSizes, Storage, Packable, ClassCounts, Grouped, Columnar)


def unlisted_parts(source: object) -> Mapping[str, Callable[[], Any]]:
    """Returns the parts of any source that is too large to keep a value for each example."""
    return with_defaults(source, Storage).unlisted_parts()


def require_listable(source: Any) -> None:
    """Raises UserError if the source is too large to keep a value for each example."""
    if unlisted_parts(source):
        raise UserError(
            f"{source.where(0)} is the first of {len(source):,}. Above {MAX_LISTED_RECORDS:,} "
            "records in a split, Lockstep cannot hold out, group, mix, balance or score them. Give "
            "smaller validation data or --holdout=0, and drop --group, --mix and any balancing."
        )


def class_counts(source: object) -> dict[str, int]:
    """Returns the number of examples, or of boxes, in each class of any source."""
    return with_defaults(source, ClassCounts).class_counts()


def group_numbers(source: object) -> np.ndarray | None:
    """Returns the group of each example of any source, or None if it has no groups."""
    return with_defaults(source, Grouped).group_numbers()


def metadata(source: object) -> Mapping[str, np.ndarray]:
    """Returns what any source knows of its examples beyond their fields."""
    return with_defaults(source, Grouped).metadata()


def stored_schema(source: object) -> Schema:
    """Returns the schema that any source has once it is packed."""
    return with_defaults(source, Packable).stored_schema


def _stored_field(name: str, field: Field) -> Field:
    if field.dtype != "string" and None not in field.shape:
        return dataclasses.replace(field, key=name, raw=True)
    # A tf.train.Example has only three types of list.
    if "string" in field.dtype:
        dtype = "string"
    elif "float" in field.dtype:
        dtype = "float32"
    else:
        dtype = "int64"
    return dataclasses.replace(field, dtype=dtype, key=name, raw=False)
