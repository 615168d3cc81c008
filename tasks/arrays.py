"""`Arrays`, the task from named inputs to named outputs: arrays, or the columns of a table."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gin
import numpy as np
import tensorflow as tf
import tf_keras

from data_io.base.errors import UserError, require_choice
from data_io.base.typed import NonNegativeFloat, PositiveInt, ProportionBelowOne, check_argument
from data_io.schema import ID, Example, Schema
from data_io.sources import statistics
from data_io.sources.source import Source
from tasks.base import Task
from tasks.exhibits import Answers, Exhibit
from tasks.models import backbones
from tasks.models.layers import Backbone
from tasks.objectives import Weighted
from tasks.outputs import KINDS, Output
from tasks.protocols import (
    DataPreferences,
    Exporting,
    Observed,
    PerExample,
    Reporting,
    Resummarize,
    Starting,
)
from tasks.tables import giveaways
from tasks.tables.encoder import AUTO, HOW_TO_NAME_FIELDS, ArrayEncoder, Encoder, FieldRoles
from tasks.tables.table_encoder import TableEncoder

_SMALL_NET = functools.partial(backbones.small_net, norm="group")


@gin.configurable
def mlp(
    inputs: Mapping[str, tf.Tensor],
    widths: Sequence[PositiveInt] = (256, 256),
    activation: str = "swish",
    dropout: ProportionBelowOne = 0.0,
) -> tf.Tensor:
    """Builds the default network of `Arrays`: dense layers on the concatenated inputs.

    It has no batch statistics, so that a run is the same on every topology.

    Args:
        inputs: Symbolic [batch, size] tensors, by name.
        widths: The number of units in each hidden layer.
        activation: The name of a Keras activation.
        dropout: The dropout rate after each hidden layer.

    Raises:
        UserError: If Keras has no such activation.
    """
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


@gin.configurable
@dataclasses.dataclass
class Arrays(Task, DataPreferences, Starting, Reporting, Exporting):
    """Learns named outputs from named inputs, with a shared network and a head for each output.

    An `Encoder` does all that differs between plain arrays and a table's columns. An `Output` has
    the loss, the metrics and the predictions of one head.

    Args:
        inputs: The names of the inputs. None takes all of a table's columns but its outputs and
            ids, or the arrays `x1` and `x2`, and then refuses one that gives an output away.
        outputs: By name, each output's kind, or a dict of its 'kind' and optionally its 'weight'
            and 'metrics'. For a table, a list of names will do.
        sample_weight: The name of an array or a column that scales each example's loss.
        network: Maps the encoded inputs to the features that all heads share.
        backbone: The network for a table's image columns.
        image_size: The side to which those images are resized. None takes it from the data.

    Raises:
        UserError: If `inputs` or `outputs` is not of that form.
    """

    inputs: Sequence[str] | None = None
    outputs: Mapping[str, str | Mapping[str, Any]] | Sequence[str] | str = ()
    sample_weight: str | None = None
    network: Callable[[Mapping[str, tf.Tensor]], tf.Tensor] = mlp
    backbone: Backbone = _SMALL_NET
    image_size: PositiveInt | None = None

    reads_columns = True

    def __post_init__(self) -> None:
        has_inputs = self.inputs is None or (self.inputs and not isinstance(self.inputs, str))
        has_outputs = self.outputs and all(isinstance(name, str) for name in self.outputs)
        if not (has_inputs and has_outputs):
            raise UserError(HOW_TO_NAME_FIELDS)
        self._output_options = _options_by_output(self.outputs)
        # The options of an output without a kind are parsed once `fit` has chosen one.
        self._output_specs = {
            name: _parse_output(name, options)
            for name, options in self._output_options.items()
            if options.get("kind") != AUTO
        }

    @property
    def _output_kinds(self) -> dict[str, type[Output] | None]:
        kinds: dict[str, type[Output] | None] = dict.fromkeys(self._output_options)
        return kinds | {name: spec.kind for name, spec in self._output_specs.items()}

    def _encoder_for(self, schema: Schema) -> Encoder:
        roles = FieldRoles(self.inputs, self._output_kinds, self.sample_weight)
        fitted = getattr(self, "fitted", {})
        if schema.is_table:
            return TableEncoder(schema, roles, fitted, self.backbone, self.image_size)
        return ArrayEncoder(schema, roles, fitted)

    @property
    def _encoder(self) -> Encoder:
        """The encoder of the task's data. It is not kept, as the trainer sets `schema` later."""
        return self._encoder_for(getattr(self, "schema", Schema()))

    def _heads(self) -> Iterator[tuple[Output, "_OutputSpec"]]:
        """Yields each fitted output with the user's settings for it, in order of name."""
        encoder = self._encoder
        for name, options in self._output_options.items():
            spec = self._output_specs.get(name)
            if spec is None:
                fitted_kind = self.fitted["outputs"][name]["kind"]
                spec = _parse_output(name, {**options, "kind": fitted_kind})
            yield encoder.make_output(name, spec.kind), spec

    # The data.

    def target_fields(self) -> Sequence[str]:
        return list(self._output_options)

    def fields(self, schema: Schema) -> Sequence[str]:
        return self._encoder_for(schema).field_names()

    def identity(self) -> Mapping[str, Any]:
        outputs = [
            f"{name}: {kind.__name__.lower() if kind else AUTO}"
            for name, kind in self._output_kinds.items()
        ]
        return {"INPUTS": self._encoder.input_names(), "OUTPUTS": outputs}

    def fit(self, source: Source) -> Mapping[str, Any]:
        encoder = self._encoder_for(source.schema)
        input_names = encoder.input_names()
        for name in self._output_options:
            if name in input_names:
                raise UserError(
                    f"'{name}' is in both INPUTS and OUTPUTS, so the model would be given its "
                    "answer. Take it out of INPUTS. To reconstruct it, save it under a second name."
                )
            if name == ID:
                raise UserError(f"Predictions name each row in '{ID}'. Rename the array '{ID}'.")
        fitted = encoder.fit(source)
        are_named = self.inputs is not None
        if found := giveaways.check(source, input_names, self._output_options, are_named=are_named):
            fitted["giveaways"] = found
        return fitted

    def check(self, source: Source) -> None:
        for output, _ in self._heads():
            output.check(source)
        self._encoder.check(source)
        if self.sample_weight:
            _check_sample_weights(source, self.sample_weight)

    def usual_settings(self, train: Source | None, batch_size: int) -> Mapping[str, int]:
        settings = None
        if train is not None:
            settings = self._encoder_for(train.schema).usual_settings(train, batch_size)
        return settings or super().usual_settings(train, batch_size)

    @property
    def vectorized(self) -> bool:  # type: ignore[override]
        """False if there are images: decoded one row at a time, they use every core."""
        return not self._encoder.schema.has_image_columns

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[Any, Any]:
        if self.vectorized:
            return self._preprocess_rows(example, seed)
        rows = {name: value[None] for name, value in example.items()}
        batch_of_one = self._preprocess_rows(rows, None if seed is None else seed[None])
        features, targets = tf.nest.map_structure(lambda values: values[0], batch_of_one)
        return features | self._encoder.image_features(example), targets

    def _preprocess_rows(self, rows: Example, seeds: tf.Tensor | None) -> tuple[Any, Any]:
        features = self._encoder.features(rows, seeds)
        targets = {}
        for output, _ in self._heads():
            targets[output.name] = output.target(rows[output.name])
            has_value = output.has_value(rows[output.name])
            if has_value is not None:
                targets[_mask_key(output.name)] = has_value
        if self.sample_weight:
            weights = tf.cast(rows[self.sample_weight], tf.float32)
            targets[self.sample_weight] = tf.reshape(weights, [-1])
        return features, targets

    # The model and its losses.

    def build_model(self) -> tf_keras.Model:
        inputs, encoded = self._encoder.build_inputs()
        features = self.network(encoded)
        # Heads are numbered, since array names may hold characters that layer names may not.
        heads = {
            output.name: tf_keras.layers.Dense(output.units, name=f"head{index}")(features)
            for index, (output, _) in enumerate(self._heads())
        }
        return tf_keras.Model(inputs, heads)

    def losses(self, targets: PerExample, outputs: PerExample) -> PerExample:
        sample_weights = targets[self.sample_weight] if self.sample_weight else 1.0
        losses = {}
        for output, spec in self._heads():
            name = output.name
            loss = output.loss(targets[name], outputs[name]) * (spec.weight * sample_weights)
            losses[f"{name}/loss"] = _masked(loss, targets.get(_mask_key(name)))
        return losses

    def metrics(self, targets: PerExample, outputs: PerExample) -> PerExample:
        metrics = {}
        for output, spec in self._heads():
            if output.MEAN_METRIC in spec.metrics:
                values = output.mean_metric(targets[output.name], outputs[output.name])
                mask = targets.get(_mask_key(output.name))
                metrics[f"{output.name}/{output.MEAN_METRIC}"] = _masked(values, mask)
        return metrics

    # Evaluation and the report.

    def observe(self, targets: PerExample, outputs: PerExample) -> PerExample:
        mask_keys = map(_mask_key, self._output_options)
        observed = {key: targets[key] for key in mask_keys if key in targets}
        for output, _ in self._heads():
            true, predicted = output.observe(targets[output.name], outputs[output.name])
            observed[f"{output.name}/true"] = true
            observed[f"{output.name}/predicted"] = predicted
        return observed

    def summarize(self, observed: Observed, source: Source | None) -> Mapping[str, Any]:
        return {
            f"{output.name}/{name}": metric(*_true_and_predicted(output, observed))
            for output, spec in self._heads()
            for name, metric in output.SPLIT_METRICS.items()
            if name in spec.metrics
        }

    def resummarizer(self, observed: Observed, source: Source | None) -> Resummarize:
        scored = [
            (output, _rows_with_a_value(output, observed), *_true_and_predicted(output, observed))
            for output, _ in self._heads()
            if f"{output.name}/true" in observed
        ]

        def resummarize(repeats: np.ndarray) -> dict[str, float]:
            metrics = {}
            for output, rows, true, predicted in scored:
                for name, value in output.resampled_metrics(true, predicted, repeats[rows]).items():
                    metrics[f"{output.name}/{name}"] = value
            return metrics

        return resummarize

    def exhibits(self, observed: Observed, source: Source | None) -> Sequence[Exhibit]:
        found = self.fitted.get("giveaways", {})
        sections: list[Exhibit] = [*giveaways.exhibits(found, are_named=self.inputs is not None)]
        for output, _ in self._heads():
            sections += output.exhibits(*_true_and_predicted(output, observed))
        return sections

    # The export.

    def serving_specs(self) -> Mapping[str, tf.TensorSpec]:
        as_text = dict.fromkeys(self._encoder.inputs_served_as_text(), tf.TensorSpec([], tf.string))
        return {**super().serving_specs(), **as_text}

    @property
    def answer_format(self) -> type[Answers]:  # type: ignore[override]
        return self._encoder.answer_format

    def export_facts(self) -> Mapping[str, Any]:
        return self._encoder.export_facts(output for output, _ in self._heads())

    def postprocess(self, outputs: PerExample) -> PerExample:
        predictions: dict[str, tf.Tensor] = {}
        for output, _ in self._heads():
            predictions.update(output.predictions(outputs[output.name]))
        return predictions


@dataclasses.dataclass(frozen=True)
class _OutputSpec:
    """What the user asks of one output."""

    kind: type[Output]
    weight: NonNegativeFloat
    metrics: Sequence[str]


def _options_by_output(outputs: Any) -> dict[str, Mapping[str, Any]]:
    """Brings each form of `Arrays.outputs` to a dict of options for each output."""
    if isinstance(outputs, str):
        outputs = [outputs]
    if not isinstance(outputs, Mapping):
        outputs = dict.fromkeys(outputs, AUTO)
    # Sorted, because gin does not keep a dict's order when it saves the config.
    return {
        name: options if isinstance(options, Mapping) else {"kind": options}
        for name, options in sorted(outputs.items())
    }


def _parse_output(name: str, options: Mapping[str, Any]) -> _OutputSpec:
    for key in options:
        require_choice(f"A setting of the output '{name}'", key, ("kind", "weight", "metrics"))
    for key in options.keys() - {"kind"}:
        check_argument(_OutputSpec, key, options[key], f"The {key} of the output '{name}'")
    kind_name = str(options.get("kind")).replace("_", "-").replace("multilabel", "multi-label")
    require_choice(f"The kind of the output '{name}'", kind_name, KINDS)
    kind = KINDS[kind_name]
    all_metrics = [kind.MEAN_METRIC, *kind.SPLIT_METRICS]
    for metric in options.get("metrics", ()):
        require_choice(f"A metric of the output '{name}'", metric, all_metrics)
    return _OutputSpec(kind, float(options.get("weight", 1.0)), options.get("metrics", all_metrics))


def _check_sample_weights(source: Source, name: str) -> None:
    field = source.schema.fields[name]
    if field.shape not in ((), (1,)) or field.dtype == "string":
        raise UserError(f"'{name}' must have one weight for each example.")
    rule = "a sample weight cannot be negative or missing. Correct it"
    statistics.require_rows(source, name, lambda weights: weights >= 0, rule)


def _mask_key(output_name: str) -> str:
    """The key, among the targets, of the mask of rows that have a value for this output."""
    return f"{output_name}/known"


def _masked(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor | Weighted:
    return values if mask is None else Weighted(values, mask)


def _rows_with_a_value(output: Output, observed: Observed) -> np.ndarray | slice:
    return observed.get(_mask_key(output.name), slice(None))


def _true_and_predicted(output: Output, observed: Observed) -> tuple[np.ndarray, np.ndarray]:
    rows = _rows_with_a_value(output, observed)
    return observed[f"{output.name}/true"][rows], observed[f"{output.name}/predicted"][rows]
