"""Checking that a batch gives the same loss and gradients however it is cut up, and if not, why."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError, abridged
from data_io.base.internals import with_autograph
from data_io.base.optional import with_defaults
from data_io.pipeline import Batch
from tasks.protocols import CustomLosses
from trainer.cluster import strategy
from trainer.cluster.coordination import Cluster
from trainer.jobs.check.batch_gradients import BatchGradients, GradientFunction, gradient_function
from trainer.jobs.check.rehearsal import (
    BATCH_SIZE,
    CheckFailed,
    CheckNotRun,
    Rehearsal,
    within_time_limit,
)
from trainer.jobs.setup.assembly import Assembly
from trainer.model.network import Network
from trainer.model.scores import score_batch
from trainer.store import checkpoints

_MICROBATCH_SIZE = 2
_REPLICAS = 2
_MAX_BATCHES = 6
# Rounding can tip a ReLU, which moves a gradient far more than a loss.
_VALUE_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 1e-2
# At a minimum the examples' gradients cancel, and little but rounding is left. So they are taken to
# be at least this large, relative to the loss.
_MIN_GRADIENT_NORM = 1e-3

_LOSS_TERM = "The loss term"
_MODEL_LOSS = "The model's own loss, from `add_loss` or a regularizer,"
_FIX_FOR_LOSS_TERMS = (
    " For a mean over tokens or pixels, return tasks.Weighted. To compare examples, set "
    "whole_batch = True."
)

# What a forward pass computes, in order: a description for the user, and the tensors.
_Intermediates = list[tuple[str, Any]]


class TopologyChecks:
    """Compares microbatches and replicas with one whole batch, which they share as a reference.

    BatchNorm is known to see an example's neighbours. It is frozen here, so that it hides nothing.
    """

    def __init__(self, rehearsal: Rehearsal) -> None:
        self._rehearsal = rehearsal
        self._network = rehearsal.assembly.network
        self._batch_norms = self._network.batch_norms()

    def check_microbatches(self) -> str:
        if self._rehearsal.real_settings.microbatch_size:
            self._require_no_batch_statistics()
        label = f"Microbatches of {_MICROBATCH_SIZE}"
        return self._compare(self._reference, _MICROBATCH_SIZE, label)

    def check_replicas(self) -> str:
        try:
            cluster = strategy.connect(strategy.Hardware(cpu_replicas=_REPLICAS))
        except UserError as error:
            raise CheckNotRun(error.message) from None
        assembly = self._copy_with_frozen_batch_norm(cluster)
        return self._compare(assembly, BATCH_SIZE // _REPLICAS, "Two replicas")

    def _require_no_batch_statistics(self) -> None:
        if self._batch_norms:
            raise CheckFailed(
                f"The BatchNorm layer '{self._batch_norms[0].name}' sees one microbatch, so the "
                "run depends on MICROBATCH_SIZE. Use GroupNorm or frozen statistics."
            )
        if names := self._network.custom_statistics:
            raise CheckFailed(
                f"The model updates {abridged(names, 3)} from each microbatch, so the run "
                "depends on MICROBATCH_SIZE. Leave that unset, or train them by a loss."
            )

    @functools.cached_property
    def _reference(self) -> Assembly:
        if self._batch_norms:
            return self._copy_with_frozen_batch_norm(cluster=None)
        return self._rehearsal.assembly

    @functools.cached_property
    def _reference_gradients(self) -> GradientFunction:
        return gradient_function(self._reference)

    @functools.cached_property
    def _weights(self) -> dict[str, np.ndarray]:
        return {name: variable.numpy() for name, variable in self._network.variables.items()}

    def _copy_with_frozen_batch_norm(self, cluster: Cluster | None) -> Assembly:
        def freeze(network: Network) -> None:
            for layer in network.batch_norms():
                layer.trainable = False

        return self._rehearsal.build_copy(cluster, freeze)

    def _reset_weights(self, assembly: Assembly) -> None:
        """Each call must start from the same weights, and a call of a model may change them."""
        checkpoints.assign_exactly(assembly.network.variables, self._weights, "The first model")

    def _compare(self, assembly: Assembly, piece_size: int, label: str) -> str:
        """Compares `assembly`, given pieces of each batch, with the reference given all of it."""
        whole_gradients = self._reference_gradients
        piece_gradients = gradient_function(
            dataclasses.replace(assembly, microbatch_size=piece_size)
        )
        for batch in within_time_limit(self._rehearsal.batches(_MAX_BATCHES)):
            self._reset_weights(self._reference)
            expected = whole_gradients(batch)
            self._reset_weights(assembly)
            actual = piece_gradients(batch)

            expected_loss = expected.metrics["loss"]
            actual_loss = actual.metrics["loss"]
            loss_error = _relative_difference(np.array(expected_loss), np.array(actual_loss))
            gradient_error = _relative_difference(
                _flat_gradients(expected),
                _flat_gradients(actual),
                min_norm=_MIN_GRADIENT_NORM * abs(expected_loss),
            )
            if gradient_error > _GRADIENT_TOLERANCE or loss_error > _VALUE_TOLERANCE:
                cause = _find_cause(self._reference, assembly, piece_size, batch)
                raise CheckFailed(
                    f"{label} give a loss of {actual_loss:.5g} where one batch gives "
                    f"{expected_loss:.5g}, and gradients that differ by {gradient_error:.1%}. "
                    f"{cause}"
                )

        exception = ""
        if self._batch_norms:
            exception = f", apart from BatchNorm, as in '{self._batch_norms[0].name}'"
        return f"{label} give the loss and gradients of one batch{exception}."


def _flat_gradients(result: BatchGradients) -> np.ndarray:
    return np.concatenate([np.ravel(gradient) for gradient in result.gradients.values()])


def _relative_difference(first: np.ndarray, second: np.ndarray, min_norm: float = 0.0) -> float:
    norm = max(float(np.linalg.norm(first)), float(np.linalg.norm(second)), min_norm, 1e-6)
    return float(np.linalg.norm(first - second) / norm)


# Finding the cause.


def _find_cause(reference: Assembly, assembly: Assembly, piece_size: int, batch: Batch) -> str:
    """Names the first value, in the order of computing, that differs when the batch is cut up."""
    if reference.network.adapter:  # Its step gives only the whole batch's loss.
        return "The step's loss is no plain mean over the examples, or a layer mixes them."
    (whole,) = _intermediates_by_piece(reference, BATCH_SIZE, batch)
    pieces = _intermediates_by_piece(assembly, piece_size, batch)

    for key in sorted(whole.keys() & pieces[0].keys()):
        _, _, description = key.partition(" ")
        expected = whole[key]
        actual = np.concatenate([piece[key] for piece in pieces])
        if description == _MODEL_LOSS:  # It may belong to no example, so only its mean must agree.
            expected = expected.mean()
            actual = actual.mean()
        is_comparable = np.shape(expected) == np.shape(actual)
        if is_comparable and _relative_difference(expected, actual) > _VALUE_TOLERANCE:
            fix = _FIX_FOR_LOSS_TERMS if description.startswith(_LOSS_TERM) else ""
            return f"{description} depends on the other examples of a batch, or on its size.{fix}"
    return "Each example's values agree, so look for a custom gradient that mixes examples."


def _intermediates_by_piece(
    assembly: Assembly, piece_size: int, batch: Batch
) -> list[Mapping[str, np.ndarray]]:
    """Cuts up `batch`, and runs `_forward_pass` on as many pieces at once as there are replicas."""
    distribution = assembly.cluster.strategy
    forward_pass = functools.partial(_forward_pass, assembly)
    run_on_replicas = tf.function(lambda pieces: distribution.run(forward_pass, (pieces,)))

    def replica_piece(offset: int, context: Any) -> Batch:
        start = offset + piece_size * context.replica_id_in_sync_group
        return tf.nest.map_structure(lambda values: values[start : start + piece_size], batch)

    results = []
    for offset in range(0, BATCH_SIZE, piece_size * assembly.cluster.replicas):
        pieces = distribution.experimental_distribute_values_from_function(
            functools.partial(replica_piece, offset)
        )
        results += distribution.experimental_local_results(run_on_replicas(pieces))
    return tf.nest.map_structure(np.asarray, results)


def _forward_pass(assembly: Assembly, batch: Batch) -> dict[str, tf.Tensor]:
    """Returns each layer's outputs and each loss, with a row for each example.

    A key is a number and a description, so that the keys sort in the order of computing.
    """
    network = assembly.network
    intermediates: _Intermediates = []
    with network.seeding(batch, True, BATCH_SIZE) as seeding, seeding.without_recomputation():
        with _recording_layer_outputs(network, intermediates):
            outputs = network(batch.features, training=True)
        if not with_defaults(assembly.task, CustomLosses).whole_batch:
            for name, term in score_batch(assembly.task, batch, outputs).terms.items():
                intermediates.append((f"{_LOSS_TERM} '{name}'", term))
    model_loss = network.model_losses(training=True, global_batch_size=BATCH_SIZE).total()
    intermediates.append((_MODEL_LOSS, tf.broadcast_to(model_loss, [batch.tags.shape[0]])))

    by_key: dict[str, tf.Tensor] = {}
    for description, values in intermediates:
        for tensor in tf.nest.flatten(values):
            if _is_float_rows_of_this_graph(tensor):
                by_key[f"{len(by_key):06d} {description}"] = tf.cast(tensor, tf.float32)
    return by_key


def _is_float_rows_of_this_graph(value: Any) -> bool:
    if not tf.is_symbolic_tensor(value) or value.graph is not tf.compat.v1.get_default_graph():
        return False
    return value.dtype.is_floating and bool(value.shape.rank)


@contextlib.contextmanager
def _recording_layer_outputs(network: Network, intermediates: _Intermediates) -> Iterator[None]:
    """Appends the outputs of each layer that this thread calls.

    Replicas are traced in turn, each in a thread of its own, and must not record one another's.
    """
    thread = threading.get_ident()

    def with_recording(layer: Any, call: Callable[..., Any]) -> Callable[..., Any]:
        def call_and_record(*args: Any, **kwargs: Any) -> Any:
            outputs = with_autograph(call)(*args, **kwargs)
            if threading.get_ident() == thread:
                description = f"The layer '{layer.name}' ({type(layer).__name__})"
                intermediates.append((description, outputs))
            return outputs

        return tf.autograph.experimental.do_not_convert(call_and_record)

    original_calls = [layer.call for layer in network.layers]
    for layer, call in zip(network.layers, original_calls, strict=True):
        layer.call = with_recording(layer, call)
    try:
        yield
    finally:
        for layer, call in zip(network.layers, original_calls, strict=True):
            layer.call = call
