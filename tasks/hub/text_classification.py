"""`TextClassification`: a pretrained text encoder that learns a table's columns from its text."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gin
import keras
import tensorflow as tf

from data_io.base.errors import UserError, abridged
from data_io.base.typed import PositiveInt, ProportionBelowOne
from data_io.schema import Example, Schema
from data_io.sequences.options import SEGMENT_IDS, Buckets, Tokenization
from data_io.sources.source import Source
from tasks.arrays import Arrays
from tasks.hub.pretrained import Pretrained, digest_of_tokenizer, in_a_graph, keras_hub
from tasks.tables.encoder import Encoder, FieldRoles, Tensors
from tasks.tables.table_encoder import TableEncoder

_TOKEN_IDS = "lockstep/token_ids"
_TOKEN_TYPES = "lockstep/token_types"  # Which of a pair of texts a token is from.


class _TextEncoder(TableEncoder):
    """Takes one column of text, or a pair. Its outputs are those of any table."""

    def _default_inputs(self) -> Sequence[str]:
        others = {*self.roles.output_kinds, self.roles.sample_weight}
        names = [
            name
            for name, field in self.schema.fields.items()
            if field.dtype == "string" and name not in others
        ]
        if len(names) != 1:
            raise UserError(
                f"The table's other columns of text are: {abridged(names) or 'none'}. Name the one "
                "to classify, or a pair, as in INPUTS = ['text']."
            )
        return names

    def describe_inputs(self) -> str:
        return f"Inputs: {abridged(self.input_names())} (text)."

    def fit_inputs(self, source: Source, sample: Example) -> dict[str, Any]:
        names = self.input_names()
        if len(names) > 2 or any(self.schema.fields[name].dtype != "string" for name in names):
            raise UserError(f"INPUTS is {names}. Name one column of text, or two.")
        return {}

    def features(self, rows: Example, seeds: tf.Tensor | None) -> Tensors:
        return {
            "token_ids": rows[_TOKEN_IDS],
            "segment_ids": rows[_TOKEN_TYPES],  # This is what KerasHub means by that name.
            "padding_mask": rows[SEGMENT_IDS],
        }

    def inputs_served_as_text(self) -> Iterable[str]:
        return ()


@gin.configurable
@dataclasses.dataclass
class TextClassification(Arrays):
    """Learns some columns of a table from its text, with a head on the mean of the tokens.

    `inputs`, `outputs` and `sample_weight` are as for `Arrays`.

    Attributes:
        pretrained: A Hugging Face name or a folder, with an encoder such as BERT.
        sequence_length: The most tokens of a text that are read.
        bucket_count: How many lengths of batch there are.
        dropout: The dropout rate before the heads.
        trains_token_embedding: Whether the table of token embeddings is trained too.
    """

    pretrained: str = "sentence-transformers/all-MiniLM-L6-v2"
    sequence_length: PositiveInt = 128
    bucket_count: PositiveInt = 5
    dropout: ProportionBelowOne = 0.1
    trains_token_embedding: bool = False

    def _encoder_for(self, schema: Schema) -> Encoder:
        if schema.fields and not schema.is_table:
            raise UserError("This recipe needs a table, such as a CSV file with text and labels.")
        roles = FieldRoles(self.inputs, self._output_kinds, self.sample_weight)
        return _TextEncoder(schema, roles, getattr(self, "fitted", {}), self.backbone, None)

    def sequences(self) -> Buckets:
        return Buckets(self.sequence_length, self._tokenization, self.bucket_count)

    @functools.cached_property
    def _tokenization(self) -> Tokenization:
        preprocessor = Pretrained(self.pretrained).load(
            "a text classifier's tokenizer",
            keras_hub().models.TextClassifierPreprocessor,
            sequence_length=self.sequence_length,
        )
        names = self._encoder.input_names()
        preprocess = in_a_graph(lambda *texts: preprocessor(x=texts), len(names))

        def tokenize(rows: Example) -> Mapping[str, tf.RaggedTensor]:
            padded = preprocess(*(rows[name] for name in names))
            token_ids = padded["token_ids"]
            token_types = padded.get("segment_ids", tf.zeros_like(token_ids))
            is_real = tf.cast(padded["padding_mask"], tf.bool)
            return {
                _TOKEN_IDS: tf.ragged.boolean_mask(token_ids, is_real),
                _TOKEN_TYPES: tf.ragged.boolean_mask(token_types, is_real),
            }

        identity = [digest_of_tokenizer(preprocessor.tokenizer), names]
        return Tokenization([_TOKEN_IDS, _TOKEN_TYPES], tokenize, identity)

    def build_model(self) -> keras.Model:
        backbone = Pretrained(self.pretrained).backbone()
        backbone.token_embedding.trainable = self.trains_token_embedding
        names = ("token_ids", "segment_ids", "padding_mask")
        inputs = {name: keras.Input([None], dtype="int32", name=name) for name in names}
        states = backbone({name: inputs[name] for name in backbone.input})
        if isinstance(states, Mapping):
            states = states["sequence_output"]
        pooled = keras.layers.GlobalAveragePooling1D()(states, mask=inputs["padding_mask"])
        pooled = keras.layers.Dropout(self.dropout)(pooled)
        heads = {
            output.name: keras.layers.Dense(output.units, name=f"head{index}")(pooled)
            for index, (output, _) in enumerate(self._heads())
        }
        return keras.Model(inputs, heads)
