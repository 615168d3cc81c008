"""Many named inputs to many named outputs: arrays, or the columns of a table."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gin
import numpy as np
import tensorflow as tf
import tf_keras

from data_io.base.errors import UserError, require_choice
from data_io.base.typed import Amount, Count, Fraction, check_argument
from data_io.schema import ID, Schema
from data_io.sources import statistics
from data_io.sources.source import Example, Source
from tasks.base import Task
from tasks.exhibits import Answers, Exhibit
from tasks.models import backbones
from tasks.models.layers import Backbone
from tasks.objectives import Weighted
from tasks.outputs import KINDS, Output, standardize
from tasks.protocols import (
    DataPreferences,
    Exporting,
    Observed,
    PerExample,
    Reporting,
    Resummarize,
    Starting,
)
from tasks.tables import columns
from tasks.tables.answers import ByColumn
from tasks.tables.inputs import Inputs
from tasks.tables.outputs import class_for

_AUTO = "auto"
_USUAL_ARRAYS = ("x1", "x2")
_SMALL_NET = functools.partial(backbones.small_net, norm="group")  # The same on every topology.
_NAME_THEM = (
    "Name the arrays or columns to use, in quotes, as in INPUTS = ['x1', 'x2'] and "
    "OUTPUTS = {'y1': 'regression', 'y2': 'classification'}."
)


@gin.configurable
def mlp(
    inputs: Mapping[str, tf.Tensor],
    widths: Sequence[Count] = (256, 256),
    activation: str = "swish",
    dropout: Fraction = 0.0,
) -> tf.Tensor:
    """Has no batch statistics, so that a run is the same on every topology."""
    try:
        tf_keras.activations.get(activation)
    except ValueError:
        raise UserError(
            f"mlp.activation is {activation!r}. Use one of Keras's, such as 'relu'."
        ) from None
    features = tf.concat(list(inputs.values()), axis=1)
    for width in widths:
        features = tf_keras.layers.Dense(width, activation)(features)
        features = tf_keras.layers.Dropout(dropout)(features)
    return features


@dataclasses.dataclass(frozen=True)
class _Wish:
    kind: type[Output]
    weight: Amount
    metrics: Sequence[str]


@dataclasses.dataclass(frozen=True)
class _Standardized:
    """How arrays enter the model. A table's columns have `Inputs`."""

    schema: Schema
    fitted: Mapping[str, Any]

    def features(self, rows: Example, seeds: tf.Tensor | None) -> dict[str, tf.Tensor]:
        return {name: standardize(rows[name], self.fitted[name]) for name in self.schema.fields}

    def layers(self) -> tuple[dict[str, tf.Tensor], dict[str, tf.Tensor]]:
        sizes = {name: x.spec.shape.num_elements() for name, x in self.schema.fields.items()}
        inputs = {name: tf_keras.Input([size], name=name) for name, size in sizes.items()}
        return inputs, inputs


@gin.configurable
@dataclasses.dataclass
class Arrays(Task, DataPreferences, Starting, Reporting, Exporting):
    inputs: Sequence[str] | None = None  # None takes a table's other columns, but for its ids.
    # Each output's kind, or a dict of its 'kind' and optionally its 'weight' and 'metrics'. For a
    # table, the names will do.
    outputs: Mapping[str, str | Mapping[str, Any]] | Sequence[str] | str = ()
    sample_weight: str | None = None  # An array that scales each example's loss.
    network: Callable[[Mapping[str, tf.Tensor]], tf.Tensor] = mlp
    backbone: Backbone = _SMALL_NET  # For a table's images.
    image_size: Count | None = None  # Of those. None takes it from the data.

    reads_columns = True

    def __post_init__(self) -> None:
        has_inputs = self.inputs is None or (self.inputs and not isinstance(self.inputs, str))
        if not has_inputs or not self.outputs or not all(isinstance(x, str) for x in self.outputs):
            raise UserError(_NAME_THEM)
        given = [self.outputs] if isinstance(self.outputs, str) else self.outputs
        given = given if isinstance(given, Mapping) else dict.fromkeys(given, _AUTO)
        # By name, because gin does not keep a dict's order when it saves the config.
        self._given = {
            name: wish if isinstance(wish := given[name], Mapping) else {"kind": wish}
            for name in sorted(given)
        }
        self._wishes = {n: _parse(n, x) for n, x in self._given.items() if x.get("kind") != _AUTO}

    def target_fields(self) -> Sequence[str]:
        return list(self._given)

    def fields(self, schema: Schema) -> Sequence[str]:
        if schema.is_table and schema.fields.keys().isdisjoint(self._given):
            raise columns.no_such_outputs(schema, self._given)
        return [*self._inputs(schema), *self._given, *filter(None, [self.sample_weight])]

    def _inputs(self, schema: Schema) -> list[str]:
        if self.inputs is not None or not schema.is_table:
            return list(self.inputs or _USUAL_ARRAYS)
        return sorted(schema.fields.keys() - {*schema.ids, *self._given, self.sample_weight})

    def identity(self) -> Mapping[str, Any]:
        kinds = dict.fromkeys(self._given, _AUTO)
        kinds |= {name: wish.kind.__name__.lower() for name, wish in self._wishes.items()}
        outputs = [f"{name}: {kind}" for name, kind in kinds.items()]
        return {"INPUTS": self._inputs(self.schema), "OUTPUTS": outputs}

    def fit(self, source: Source) -> Mapping[str, Any]:
        inputs = self._inputs(source.schema)
        for name in self._given:
            if name in inputs:
                raise UserError(
                    f"'{name}' is in both INPUTS and OUTPUTS, so the model would be given its "
                    "answer. Take it out of INPUTS. To reconstruct it, save it under a second name."
                )
            if name == ID:
                raise UserError(f"Predictions name each row in '{ID}'. Rename the array '{ID}'.")
        if source.schema.is_table:
            kinds = {name: self._wishes[name].kind for name in self._wishes}
            return columns.fit(source, inputs, dict.fromkeys(self._given) | kinds)
        if self._given.keys() != self._wishes.keys():
            raise UserError(_NAME_THEM)
        for name, field in source.schema.select(self.fields(source.schema)).fields.items():
            if field.dtype == "string" or None in field.shape:
                raise UserError(f"'{name}' is {field}. This task needs numbers of a fixed shape.")
        outputs = {name: wish.kind.fit(source, name) for name, wish in self._wishes.items()}
        return {"inputs": statistics.moments(source, inputs), "outputs": outputs}

    def check(self, source: Source) -> None:
        for output, _ in self._outputs():
            output.check(source)
        if self.schema.is_table:
            columns.require_values(source, list(self._given))
        if self.sample_weight:
            field = source.schema.fields[self.sample_weight]
            if field.shape not in ((), (1,)) or field.dtype == "string":
                raise UserError(f"'{self.sample_weight}' must have one weight for each example.")
            rule = "a sample weight cannot be negative or missing. Correct it"
            statistics.require_rows(source, self.sample_weight, lambda x: x >= 0, rule)

    def usual_settings(self, train: Source | None, batch_size: int) -> Mapping[str, int]:
        if train is not None and train.schema.is_table:
            return columns.usual_settings(train, batch_size)
        return super().usual_settings(train, batch_size)

    def _outputs(self) -> Iterator[tuple[Output, _Wish]]:
        for name, given in self._given.items():
            field, fitted = self.schema.fields[name], self.fitted["outputs"][name]
            wish = self._wishes.get(name) or _parse(name, {**given, "kind": fitted["kind"]})
            kind = class_for(wish.kind, field) if field.kind else wish.kind
            yield kind(name, field, fitted), wish

    @property
    def _columns(self) -> Inputs:
        return Inputs(self.schema, self.fitted["inputs"], self.backbone, self.image_size)

    @property
    def _entry(self) -> Inputs | _Standardized:
        if self.schema.is_table:
            return self._columns
        return _Standardized(self.schema.select(self._inputs(self.schema)), self.fitted["inputs"])

    @property
    def vectorized(self) -> bool:  # type: ignore[override]
        """Images are decoded one by one, and so on every core."""
        return not (hasattr(self, "schema") and self.schema.has_image_columns)

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[Any, Any]:
        if self.vectorized:
            return self._preprocess_rows(example, seed)
        rows = {name: value[None] for name, value in example.items()}
        pair = self._preprocess_rows(rows, None if seed is None else seed[None])
        features, targets = tf.nest.map_structure(lambda values: values[0], pair)
        return features | self._columns.pictures(example), targets

    def _preprocess_rows(self, rows: Example, seeds: tf.Tensor | None) -> tuple[Any, Any]:
        features = self._entry.features(rows, seeds)
        targets = {}
        for output, _ in self._outputs():
            targets[output.name] = output.target(rows[output.name])
            if (known := output.known(rows[output.name])) is not None:
                targets[f"{output.name}/known"] = known
        if self.sample_weight:
            weights = tf.cast(rows[self.sample_weight], tf.float32)
            targets[self.sample_weight] = tf.reshape(weights, [-1])
        return features, targets

    def build_model(self) -> tf_keras.Model:
        inputs, embedded = self._entry.layers()
        features = self.network(embedded)
        # Heads are numbered, since array names may hold characters that layer names may not.
        heads = {
            output.name: tf_keras.layers.Dense(output.units, name=f"head{nth}")(features)
            for nth, (output, _) in enumerate(self._outputs())
        }
        return tf_keras.Model(inputs, heads)

    def losses(self, targets: PerExample, outputs: PerExample) -> PerExample:
        weights = targets[self.sample_weight] if self.sample_weight else 1.0
        return {
            f"{out.name}/loss": _where_known(
                out.loss(targets[out.name], outputs[out.name]) * (wish.weight * weights),
                targets.get(f"{out.name}/known"),
            )
            for out, wish in self._outputs()
        }

    def metrics(self, targets: PerExample, outputs: PerExample) -> PerExample:
        return {
            f"{out.name}/{out.MEAN}": _where_known(
                out.mean_metric(targets[out.name], outputs[out.name]),
                targets.get(f"{out.name}/known"),
            )
            for out, wish in self._outputs()
            if out.MEAN in wish.metrics
        }

    def observe(self, targets: PerExample, outputs: PerExample) -> PerExample:
        observed = {name: targets[name] for x in self._given if (name := f"{x}/known") in targets}
        for out, _ in self._outputs():
            true, predicted = out.readable(targets[out.name], outputs[out.name])
            observed |= {f"{out.name}/true": true, f"{out.name}/predicted": predicted}
        return observed

    def summarize(self, observed: Observed, source: Source | None) -> Mapping[str, Any]:
        return {
            f"{out.name}/{name}": score(*_true_and_predicted(out, observed))
            for out, wish in self._outputs()
            for name, score in out.SCORES.items()
            if name in wish.metrics
        }

    def resummarizer(self, observed: Observed, source: Source | None) -> Resummarize:
        def scores(times: np.ndarray) -> Iterator[tuple[str, float]]:
            for out in (x for x, _ in self._outputs() if f"{x.name}/true" in observed):
                own = times[observed.get(f"{out.name}/known", slice(None))]
                found = out.resampled(*_true_and_predicted(out, observed), own)
                yield from ((f"{out.name}/{name}", found[name]) for name in found)

        return lambda times: dict(scores(times))

    def exhibits(self, observed: Observed, source: Source | None) -> Sequence[Exhibit]:
        return [
            exhibit
            for out, _ in self._outputs()
            for exhibit in out.exhibits(*_true_and_predicted(out, observed))
        ]

    def serving_specs(self) -> Mapping[str, tf.TensorSpec]:
        as_text = self._columns.of("date", "boolean") if self.schema.is_table else ()
        return {**super().serving_specs(), **dict.fromkeys(as_text, tf.TensorSpec([], tf.string))}

    @property
    def answer_format(self) -> type[Answers]:  # type: ignore[override]
        return ByColumn if hasattr(self, "schema") and self.schema.is_table else Answers

    def export_facts(self) -> Mapping[str, Any]:
        if not self.schema.is_table:
            return {}
        named = {out.name: out.classes for out, _ in self._outputs() if hasattr(out, "classes")}
        return {"classes": named, **self._columns.known()}

    def postprocess(self, outputs: PerExample) -> PerExample:
        answers = (output.answer(outputs[output.name]) for output, _ in self._outputs())
        return {name: value for answer in answers for name, value in answer.items()}


def _where_known(values: tf.Tensor, known: tf.Tensor | None) -> tf.Tensor | Weighted:
    return values if known is None else Weighted(values, known)


def _true_and_predicted(output: Output, observed: Observed) -> tuple[np.ndarray, np.ndarray]:
    rows = observed.get(f"{output.name}/known", slice(None))
    return observed[f"{output.name}/true"][rows], observed[f"{output.name}/predicted"][rows]


def _parse(name: str, given: Mapping[str, Any]) -> _Wish:
    for key in given:
        require_choice(f"A setting of the output '{name}'", key, ("kind", "weight", "metrics"))
    for key in given.keys() - {"kind"}:
        check_argument(_Wish, key, given[key], f"The {key} of the output '{name}'")
    spelling = str(given.get("kind")).replace("_", "-").replace("multilabel", "multi-label")
    require_choice(f"The kind of the output '{name}'", spelling, KINDS)
    kind = KINDS[spelling]
    known = [kind.MEAN, *kind.SCORES]
    for metric in given.get("metrics", ()):
        require_choice(f"A metric of the output '{name}'", metric, known)
    return _Wish(kind, float(given.get("weight", 1.0)), given.get("metrics", known))
