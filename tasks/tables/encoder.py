"""The interface through which `Arrays` reads its data, and its simple case: plain arrays."""

import abc
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf
import tf_keras

from data_io.base.errors import UserError
from data_io.schema import Example, Schema
from data_io.sources import statistics
from data_io.sources.source import Source
from tasks.exhibits import Answers
from tasks.outputs import Output, standardize

Tensors = dict[str, tf.Tensor]

HOW_TO_NAME_FIELDS = (
    "Name the arrays or columns to use, in quotes, as in INPUTS = ['x1', 'x2'] and "
    "OUTPUTS = {'y1': 'regression', 'y2': 'classification'}."
)
AUTO = "auto"  # The kind of an output that the user has only named.
_DEFAULT_ARRAYS = ("x1", "x2")


class FieldRoles(NamedTuple):
    """The fields that the user has named. None leaves the inputs, or a kind, to the encoder."""

    inputs: Sequence[str] | None
    output_kinds: Mapping[str, type[Output] | None]
    sample_weight: str | None


@dataclasses.dataclass(frozen=True)
class Encoder(abc.ABC):
    """Turns one sort of data into the model's features, input layers and outputs."""

    schema: Schema
    roles: FieldRoles
    fitted: Mapping[str, Any]  # What `fit` returned. It is empty until then.

    answer_format: ClassVar[type[Answers]] = Answers

    def input_names(self) -> list[str]:
        """Returns the fields that the model takes."""
        return list(self.roles.inputs or self._default_inputs())

    @abc.abstractmethod
    def _default_inputs(self) -> Sequence[str]: ...

    def field_names(self) -> list[str]:
        """Returns all fields to read: the inputs, the outputs and any sample weight."""
        names = [*self.input_names(), *self.roles.output_kinds]
        if self.roles.sample_weight:
            names.append(self.roles.sample_weight)
        return names

    @abc.abstractmethod
    def fit(self, source: Source) -> dict[str, Any]:
        """Returns the training split's statistics by field, under 'inputs' and 'outputs'."""

    def check(self, source: Source) -> None:  # noqa: B027
        """Raises UserError if a split cannot be used."""

    def usual_settings(self, train: Source, batch_size: int) -> Mapping[str, int] | None:
        """Returns `train_steps` and `eval_every` for this data, or None for the defaults."""
        return None

    def make_output(self, name: str, kind: type[Output]) -> Output:
        """Returns the fitted output that learns the field `name`."""
        return kind(name, self.schema.fields[name], self.fitted["outputs"][name])

    @abc.abstractmethod
    def features(self, rows: Example, seeds: tf.Tensor | None) -> Tensors:
        """Returns the features of a batch of rows, except for their images."""

    def image_features(self, row: Example) -> Tensors:
        """Returns the decoded images of one row."""
        return {}

    @abc.abstractmethod
    def build_inputs(self) -> tuple[Tensors, Tensors]:
        """Returns the model's symbolic inputs, and their [batch, size] encodings."""

    def inputs_served_as_text(self) -> Iterable[str]:
        """Returns the inputs that are stored as numbers, but that an export takes as text."""
        return ()

    def export_facts(self, outputs: Iterable[Output]) -> Mapping[str, Any]:
        """Returns the JSON that `answer_format` needs."""
        return {}


class ArrayEncoder(Encoder):
    """Encodes numeric arrays of a fixed shape, by standardizing and flattening each."""

    def _default_inputs(self) -> Sequence[str]:
        return _DEFAULT_ARRAYS

    def fit(self, source: Source) -> dict[str, Any]:
        kinds = {name: kind for name, kind in self.roles.output_kinds.items() if kind}
        if kinds.keys() != self.roles.output_kinds.keys():  # Only a table's can be inferred.
            raise UserError(HOW_TO_NAME_FIELDS)
        for name, field in self.schema.select(self.field_names()).fields.items():
            if None in field.shape:
                _require_one_length(source, name)
            if field.dtype == "string" or None in field.shape:
                raise UserError(f"'{name}' is {field}. This task needs numbers of a fixed shape.")
        outputs = {name: kind.fit(source, name) for name, kind in kinds.items()}
        return {"inputs": statistics.moments(source, self.input_names()), "outputs": outputs}

    def features(self, rows: Example, seeds: tf.Tensor | None) -> Tensors:
        names = self.schema.select(self.input_names()).fields
        return {name: standardize(rows[name], self.fitted["inputs"][name]) for name in names}

    def build_inputs(self) -> tuple[Tensors, Tensors]:
        inputs = {
            name: tf_keras.Input([field.spec.shape.num_elements()], name=name)
            for name, field in self.schema.select(self.input_names()).fields.items()
        }
        return inputs, inputs


def _require_one_length(source: Source, name: str) -> None:
    """Raises UserError for the first example whose list has another length than most have."""
    lengths = np.array([len(example[name]) for example in source.select([name]).examples()])
    usual = np.bincount(lengths[lengths > 0], minlength=1).argmax()
    if len(odd := np.flatnonzero(lengths != usual)):
        raise UserError(
            f"{source.where(int(odd[0]))}: '{name}' has {lengths[odd[0]]} values, where most "
            f"examples have {usual}. {len(odd):,} of {len(lengths):,} differ. This task needs "
            "numbers of a fixed shape: fill them in, or leave that field out."
        )
