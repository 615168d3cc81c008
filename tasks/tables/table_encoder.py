"""The encoder of tables: it chooses their inputs and outputs, and tells the user its choices."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.console import say
from data_io.base.errors import UserError, abridged, suggest
from data_io.schema import Example, Schema
from data_io.sources.source import Source
from data_io.tabular import profile
from tasks.models.layers import Backbone
from tasks.outputs import KINDS, Output
from tasks.tables.answers import ByColumn
from tasks.tables.encoder import AUTO, Encoder, Tensors
from tasks.tables.giveaways import binding_flag
from tasks.tables.inputs import InputColumns, fit_inputs
from tasks.tables.output_kinds import infer_kind
from tasks.tables.outputs import ClassColumn, column_class_for

# The default length of a run is so many epochs, within a range of steps.
_USUAL_EPOCHS = 100
_MIN_EPOCHS = 2
_STEP_RANGE = (500, 10_000)
_STEP_RANGE_WITH_IMAGES = (300, 1000)
_EVALUATIONS_PER_RUN = 20


@dataclasses.dataclass(frozen=True)
class TableEncoder(Encoder):
    """Encodes a table's columns: numbers, dates, categories, lists and images."""

    backbone: Backbone
    image_size: int | None

    answer_format = ByColumn

    @property
    def _columns(self) -> InputColumns:
        return InputColumns(self.schema, self.fitted["inputs"], self.backbone, self.image_size)

    def _default_inputs(self) -> Sequence[str]:
        others = {*self.schema.ids, *self.roles.output_kinds, self.roles.sample_weight}
        return sorted(self.schema.fields.keys() - others)

    def field_names(self) -> list[str]:
        if self.schema.fields.keys().isdisjoint(self.roles.output_kinds):
            raise no_such_outputs(self.schema, self.roles.output_kinds)
        return super().field_names()

    def fit(self, source: Source) -> dict[str, Any]:
        input_names = self.input_names()
        kinds = self.roles.output_kinds
        if not input_names:
            raise UserError("The table has no columns but outputs and ids. Name some in INPUTS.")
        _refuse_clashing_names(list(kinds))

        sample = profile.sample_rows(source)
        say(self.describe_inputs())
        outputs = {}
        for name, kind in kinds.items():
            if kind:
                outputs[name] = _fit_output(source, name, kind, sample[name])
            else:
                kind_name = self._infer_kind(name, sample)
                fitted = _fit_output(source, name, KINDS[kind_name], sample[name])
                outputs[name] = {**fitted, "kind": kind_name}
        return {"inputs": self.fit_inputs(source, sample), "outputs": outputs}

    def describe_inputs(self) -> str:
        """Tells the user how each input is read."""
        return _describe_inputs(self.schema, self.input_names())

    def fit_inputs(self, source: Source, sample: Example) -> dict[str, Any]:
        """Returns the statistics of the input columns, by name."""
        return fit_inputs(source, sample, self.input_names())

    def _infer_kind(self, name: str, sample: Example) -> str:
        """Returns the kind of an output that the user only named, or asks for it."""
        inputs = (
            sample[input_name]
            for input_name, field in self.schema.select(self.input_names()).fields.items()
            if field.family not in ("list", "image")
        )
        if kind := infer_kind(name, self.schema.fields[name], sample[name], inputs):
            return kind

        names_of_kinds = {kind: kind_name for kind_name, kind in reversed(list(KINDS.items()))}
        outputs = {
            output: names_of_kinds[kind] if kind else AUTO
            for output, kind in self.roles.output_kinds.items()
        }
        as_classes = binding_flag("OUTPUTS", outputs | {name: "classification"})
        as_quantity = binding_flag("OUTPUTS", outputs | {name: "regression"})
        raise UserError(
            f"'{name}' holds the whole numbers from {np.nanmin(sample[name]):.0f} to "
            f"{np.nanmax(sample[name]):.0f}, which could be classes or a quantity. For classes, "
            f"add {as_classes} to the command. For a quantity, add {as_quantity} instead."
        )

    def check(self, source: Source) -> None:
        """Refuses a split in which an output has no value, as it could not be scored."""
        for name in self.roles.output_kinds:
            chunks = (chunk[name] for _, chunk in source.select([name]).scan())
            if all(profile.missing_rows(values).all() for values in chunks):
                raise UserError(
                    f"'{name}' has no value in the {len(source):,} rows to be scored, from "
                    f"{source.where(0)} on. Give rows that have one, or raise --holdout."
                )

    def usual_settings(self, train: Source, batch_size: int) -> Mapping[str, int]:
        """Evaluates often, since a model soon overfits a small table and the best step is kept."""
        steps_per_epoch = len(train) / batch_size
        step_range = _STEP_RANGE_WITH_IMAGES if self.schema.has_image_columns else _STEP_RANGE
        steps = np.clip(_USUAL_EPOCHS * steps_per_epoch, *step_range)
        steps = max(steps, _MIN_EPOCHS * steps_per_epoch)
        eval_every = _up_to_a_round_number(steps / _EVALUATIONS_PER_RUN)
        return {"train_steps": eval_every * _EVALUATIONS_PER_RUN, "eval_every": eval_every}

    def make_output(self, name: str, kind: type[Output]) -> Output:
        field = self.schema.fields[name]
        return super().make_output(name, column_class_for(kind, field) if field.kind else kind)

    def features(self, rows: Example, seeds: tf.Tensor | None) -> Tensors:
        return self._columns.features(rows, seeds)

    def image_features(self, row: Example) -> Tensors:
        return self._columns.image_features(row)

    def build_inputs(self) -> tuple[Tensors, Tensors]:
        return self._columns.build_inputs()

    def inputs_served_as_text(self) -> Iterable[str]:
        return self._columns.fields_of("date", "boolean")

    def export_facts(self, outputs: Iterable[Output]) -> Mapping[str, Any]:
        return {
            "classes": {
                output.name: output.classes for output in outputs if isinstance(output, ClassColumn)
            },
            "categories": self._columns.training_categories(),
            "ranges": self._columns.training_ranges(),
            "row_counts": self._columns.training_row_counts(),
        }


def no_such_outputs(schema: Schema, output_names: Iterable[str]) -> UserError:
    """Returns the error for a table that has none of the outputs. It suggests the last column."""
    name = next(iter(output_names))
    last_column = list(schema.fields)[-1]
    return UserError(
        f"OUTPUTS names '{name}', and the table has no such column. {suggest(name, schema.fields)} "
        f"Name what is to be predicted, as in {binding_flag('OUTPUTS', [last_column])}."
    )


def _refuse_clashing_names(output_names: Sequence[str]) -> None:
    for name in output_names:
        for derived_name in (f"{name}_score", f"{name}_probabilities"):
            if derived_name in output_names:
                raise UserError(
                    f"Predictions use the name '{derived_name}' for another output. "
                    "Rename that column."
                )


def _describe_inputs(schema: Schema, input_names: Sequence[str]) -> str:
    by_family = collections.defaultdict(list)
    for name in input_names:
        by_family[schema.fields[name].family].append(name)
    groups = (f"{abridged(names, 30)} ({family})" for family, names in sorted(by_family.items()))
    description = f"Inputs: {'; '.join(groups)}."
    if unused_ids := [name for name in schema.ids if name not in schema.fields]:
        description += f" Left out as ids: {abridged(unused_ids)}."
    return description


def _fit_output(
    source: Source, name: str, kind: type[Output], sample: np.ndarray
) -> dict[str, Any]:
    """Fits and announces one output."""
    field = source.schema.fields[name]
    column_class = column_class_for(kind, field)
    fitted = dict(column_class.fit_column(source, name, sample))

    message = f"Output: {name}, {column_class(name, field, fitted).describe()}."
    if missing_fraction := profile.missing_rows(sample).mean():
        message += f" The {missing_fraction:.2%} of rows that have none are left out for it."
    say(message)
    return fitted


def _up_to_a_round_number(value: float) -> int:
    """Rounds up to a multiple of half of the leading power of ten, as from 230 to 250."""
    unit = 10 ** int(math.log10(value)) // 2
    return math.ceil(value / unit) * unit
