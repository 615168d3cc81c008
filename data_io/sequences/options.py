"""`Packing` and `Buckets`: how a task wants its sequences put into rows of a static shape."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from data_io.base.errors import UserError
from data_io.schema import Example, Field, Schema

SEGMENT_IDS = "segment_ids"
POSITIONS = "positions"


@dataclasses.dataclass(frozen=True)
class Tokenization:
    """How examples become sequences of whole numbers. It is done once, into the cache.

    Attributes:
        fields: The names of the sequences that each example gets, all of one length.
        tokenize: Maps a batch of examples, as tensors by field, to each of those sequences by name:
            a ragged tensor, or a list of lists. It is called from several threads. For an export to
            a SavedModel, it must consist of TensorFlow's ops.
        identity: A JSON value that changes if the results do, such as a digest of the vocabulary.
    """

    fields: Sequence[str]
    tokenize: Callable[[Example], Mapping[str, Any]]
    identity: Any


@dataclasses.dataclass(frozen=True)
class RowFormat:
    """What `Packing` and `Buckets` share."""

    length: int
    tokenization: Tokenization | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.length, int) or self.length < 2:
            raise UserError(f"The sequence length is {self.length!r}. Give 2 or more tokens.")

    def identity(self) -> dict[str, Any]:
        """What a resume may not change."""
        tokenizer = self.tokenization and self.tokenization.identity
        return {"kind": type(self).__name__, "length": self.length, "tokenizer": tokenizer}

    def token_dtypes(self, schema: Schema) -> dict[str, str]:
        """Returns the fields that have a value for each token, given the schema of the examples."""
        if self.tokenization:
            return dict.fromkeys(self.tokenization.fields, "int32")
        dtypes = {
            name: "float32" if "float" in field.dtype else field.dtype  # As a record holds them.
            for name, field in schema.fields.items()
            if field.shape == (None,) and field.dtype != "string"
        }
        if not dtypes:
            raise UserError(
                f"{type(self).__name__} needs a field that is a list of numbers, and the data has "
                "none. For text, give it a tasks.Tokenization."
            )
        return dtypes

    def other_fields(self, schema: Schema) -> dict[str, Field]:
        """Returns the examples' fields that a row has as they are."""
        return {}

    def row_schema(self, schema: Schema) -> Schema:
        """Returns the schema of what `preprocess` gets, given that of the examples."""
        dtypes = self.token_dtypes(schema)
        other_fields = self.other_fields(schema)
        if taken := sorted({SEGMENT_IDS, POSITIONS} & {*dtypes, *other_fields}):
            raise UserError(f"{type(self).__name__} adds '{taken[0]}'. Rename the data's field.")
        dtypes |= {SEGMENT_IDS: "int32", POSITIONS: "int32"}
        padded = {name: Field(dtype, (self.length,)) for name, dtype in dtypes.items()}
        return dataclasses.replace(schema, fields=other_fields | padded)

    def pad(self, schema: Schema, tokens: Example, segment_lengths: tf.RaggedTensor) -> Example:
        """Makes rows of `length` out of ragged ones, and numbers their segments and positions."""
        shape = [None, self.length]
        rows = {
            name: tf.cast(tokens[name].to_tensor(shape=shape), dtype)
            for name, dtype in self.token_dtypes(schema).items()
        }
        row_lengths = tf.reduce_sum(segment_lengths, axis=1)
        flat_positions = tf.ragged.range(segment_lengths.flat_values).flat_values
        positions = tf.RaggedTensor.from_row_lengths(flat_positions, row_lengths, validate=False)
        rows[POSITIONS] = tf.cast(positions.to_tensor(shape=shape), tf.int32)
        is_real = tf.sequence_mask(row_lengths, self.length, tf.int32)
        rows[SEGMENT_IDS] = tf.cumsum(tf.cast(rows[POSITIONS] == 0, tf.int32), axis=1) * is_real
        return rows

    def one_per_row(self, schema: Schema, examples: Example) -> Example:
        """Gives each example of a batch a row of its own, in the graph, as an export does."""
        tokens = self.tokenization.tokenize(examples) if self.tokenization else examples
        ragged = {name: _as_ragged(tokens[name]) for name in self.token_dtypes(schema)}
        lengths = next(iter(ragged.values())).row_lengths()
        too_long = f"An input has more than the {self.length:,} tokens that the model takes"
        with tf.control_dependencies(
            [tf.Assert(tf.reduce_all(lengths <= self.length), [too_long])]
        ):
            segment_lengths = tf.RaggedTensor.from_uniform_row_length(tf.identity(lengths), 1)
            ragged = {name: tf.identity(values) for name, values in ragged.items()}
        others = {name: examples[name] for name in self.other_fields(schema)}
        return others | self.pad(schema, ragged, segment_lengths)


@dataclasses.dataclass(frozen=True)
class Packing(RowFormat):
    """Puts several examples in each row. The model must keep them apart, by `segment_ids`.

    `preprocess` gets each sequence padded with zeros, and no other field of the data. It also gets
    `segment_ids`, which number a row's examples from 1 and are 0 for padding, and `positions`,
    which start again in each example.

    Attributes:
        length: The number of tokens in a row. A longer example is cut into several.
        tokenization: Makes the sequences. Without it, they are the data's lists of numbers.
    """

    length: int
    tokenization: Tokenization | None = None

    def other_fields(self, schema: Schema) -> dict[str, Field]:
        others = sorted(schema.fields.keys() - self.token_dtypes(schema).keys())
        if others and self.tokenization is None:
            raise UserError(
                f"'{others[0]}' has no value for each token, so it cannot be packed. Leave it out "
                "of the task's `fields`, or use tasks.Buckets."
            )
        return {}


@dataclasses.dataclass(frozen=True)
class Buckets(RowFormat):
    """Trains on batches of examples of about one length, and cuts the padding that all share.

    `preprocess` gets the fields that it would under `Packing`, and the data's other fields too. It
    and the model must work for rows of any length.

    Attributes:
        length: The most tokens that an example may have.
        tokenization: Makes the sequences. Without it, they are the data's lists of numbers.
        count: How many lengths the step is traced for. More waste less, and take longer to start.
    """

    length: int
    tokenization: Tokenization | None = None
    count: int = 5

    def other_fields(self, schema: Schema) -> dict[str, Field]:
        dtypes = self.token_dtypes(schema)
        return {name: field for name, field in schema.fields.items() if name not in dtypes}


def _as_ragged(rows: tf.Tensor | tf.RaggedTensor) -> tf.RaggedTensor:
    return rows if isinstance(rows, tf.RaggedTensor) else tf.RaggedTensor.from_tensor(rows)
