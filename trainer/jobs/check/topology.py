"""Whether a batch gives the same loss and gradients however it is cut up, and if not, why."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError, abridged
from data_io.base.optional import with_defaults
from data_io.pipeline import Batch
from tasks.protocols import (
    CustomLosses,
)
from trainer import internals
from trainer.cluster import strategy
from trainer.jobs.check.learning import for_a_while
from trainer.jobs.check.rehearsal import BATCH, Failed, NotRun, Rehearsal
from trainer.jobs.setup.assembly import Assembly
from trainer.model.network import Network
from trainer.model.scores import score_batch
from trainer.store import checkpoints

_MICROBATCH, _MOST_BATCHES = 2, 6
# Rounding can tip a ReLU, which moves a gradient far more than a loss.
_OF_VALUES, _OF_GRADIENTS = 1e-4, 1e-2
_FOR_TERMS = (
    " For a mean over tokens or pixels, return tasks.Weighted. To compare examples, set "
    "whole_batch = True."
)


class Topologies:
    """BatchNorm is known to see its neighbours. It is frozen here, so that it hides nothing."""

    def __init__(self, job: Rehearsal) -> None:
        self._job, self._norms = job, job.parts.state.network.batch_norms()

    @functools.cached_property
    def _start(self) -> dict[str, np.ndarray]:
        return {name: x.numpy() for name, x in self._job.parts.state.network.variables.items()}

    def microbatches(self) -> str:
        if self._norms and self._job.asked.microbatch_size:
            raise Failed(
                f"The BatchNorm layer '{self._norms[0].name}' sees one microbatch, so the run "
                "depends on MICROBATCH_SIZE. Use GroupNorm or frozen statistics."
            )
        written = self._job.parts.state.network.custom_statistics
        if written and self._job.asked.microbatch_size:
            raise Failed(
                f"The model updates {abridged(written, 3)} from each microbatch, so the run "
                "depends on MICROBATCH_SIZE. Leave that unset, or train them by a loss."
            )
        return self._compare(self._one[0], _MICROBATCH, f"Microbatches of {_MICROBATCH}")

    def replicas(self) -> str:
        try:
            cluster = strategy.connect(strategy.Hardware(cpu_replicas=2))
        except UserError as error:
            raise NotRun(error.message) from None
        return self._compare(self._twin(cluster), BATCH // 2, "Two replicas")

    @functools.cached_property
    def _one(self) -> tuple[Assembly, Callable[[Batch], Any]]:
        parts = self._twin(None) if self._norms else self._job.parts
        return parts, parts.gradients()

    def _twin(self, cluster: strategy.Cluster | None) -> Assembly:
        def freeze(network: Network) -> None:
            for norm in network.batch_norms():
                norm.trainable = False

        return self._job.again(cluster, freeze)

    def _from_the_start(self, parts: Assembly, run: Callable[[Batch], Any], batch: Batch) -> Any:
        """A call of a model may change its variables."""
        checkpoints.assign(parts.state.network.variables, self._start, "The first model")
        return run(batch)

    def _compare(self, parts: Assembly, size: int, what: str) -> str:
        one, whole = self._one
        pieces = dataclasses.replace(parts, microbatch=size).gradients()
        for batch in for_a_while(self._job.batches(_MOST_BATCHES)):
            gradients, figures = self._from_the_start(one, whole, batch)
            others, other_figures = self._from_the_start(parts, pieces, batch)
            loss, other_loss = figures["loss"], other_figures["loss"]
            first, second = (
                np.concatenate([*map(np.ravel, x.values())]) for x in (gradients, others)
            )
            # At a minimum the examples' gradients cancel, and little but rounding is left.
            gap = _gap(first, second, least_size=1e-3 * abs(loss))
            if gap > _OF_GRADIENTS or _gap(np.array(loss), np.array(other_loss)) > _OF_VALUES:
                raise Failed(
                    f"{what} give a loss of {other_loss:.5g} where one batch gives {loss:.5g}, and "
                    f"gradients that differ by {gap:.1%}. {_cause(one, parts, size, batch)}"
                )
        aside = f", apart from BatchNorm, as in '{self._norms[0].name}'" if self._norms else ""
        return f"{what} give the loss and gradients of one batch{aside}."


def _values_by_piece(parts: Assembly, size: int, batch: Batch) -> list[dict[str, np.ndarray]]:
    on, replicas = parts.cluster.strategy, parts.cluster.replicas
    graph = tf.function(lambda pieces: on.run(functools.partial(_values, parts), (pieces,)))

    def piece(first: int, context: Any) -> Batch:
        start = first + size * context.replica_id_in_sync_group
        return tf.nest.map_structure(lambda values: values[start : start + size], batch)

    found = []
    for first in range(0, BATCH, size * replicas):
        pieces = on.experimental_distribute_values_from_function(functools.partial(piece, first))
        found += on.experimental_local_results(graph(pieces))
    return tf.nest.map_structure(np.asarray, found)


def _gap(first: np.ndarray, second: np.ndarray, least_size: float = 0.0) -> float:
    size = max(float(np.linalg.norm(first)), float(np.linalg.norm(second)), least_size, 1e-6)
    return float(np.linalg.norm(first - second) / size)


def _cause(one: Assembly, other: Assembly, size: int, batch: Batch) -> str:
    """The first value, in the order of computing, that an example does not get in both."""
    if one.state.network.adapter:  # Its step gives only the whole batch's loss.
        return "The step's loss is no plain mean over the examples, or a layer mixes them."
    (whole,), pieces = _values_by_piece(one, BATCH, batch), _values_by_piece(other, size, batch)
    for key in sorted(whole.keys() & pieces[0].keys()):
        joined = np.concatenate([piece[key] for piece in pieces])
        a, b = (whole[key].mean(), joined.mean()) if "`add_loss`" in key else (whole[key], joined)
        if np.shape(a) == np.shape(b) and _gap(a, b) > _OF_VALUES:
            what = key.partition(" ")[2]
            fix = _FOR_TERMS if what.startswith("The loss term") else ""
            return f"{what} depends on the other examples of a batch, or on its size.{fix}"
    return "Each example's values agree, so look for a custom gradient that mixes examples."


def _values(parts: Assembly, batch: Batch) -> dict[str, tf.Tensor]:
    """A row for each example, by keys that sort in the order of computing."""
    network, size, found = parts.state.network, batch.tags.shape[0], list[tuple[str, Any]]()
    with network.seeding(batch, True, BATCH) as pinning, pinning.without_recomputation():
        with _noting_results(network, found):
            outputs = network(batch.features, training=True)
        terms = (
            {}
            if with_defaults(parts.task, CustomLosses).whole_batch
            else score_batch(parts.task, batch, outputs).terms
        )
    found += [(f"The loss term '{name}'", values) for name, values in terms.items()]
    own = tf.broadcast_to(sum(network.model_losses(True, BATCH)), [size])
    found.append(("The model's own loss, from `add_loss` or a regularizer,", own))
    graph = tf.compat.v1.get_default_graph()
    rows = (
        (name, tf.cast(x, tf.float32))
        for name, values in found
        for x in tf.nest.flatten(values)
        if tf.is_symbolic_tensor(x) and x.graph is graph and x.dtype.is_floating and x.shape.rank
    )
    return {f"{nth:06d} {name}": x for nth, (name, x) in enumerate(rows)}


@contextlib.contextmanager
def _noting_results(network: Network, found: list[tuple[str, Any]]) -> Iterator[None]:
    """Replicas are traced in turn, each in its thread, and each notes only its own."""
    thread = threading.get_ident()

    def noting(layer: Any, call: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            results = internals.with_autograph(call)(*args, **kwargs)
            if threading.get_ident() == thread:
                found.append((f"The layer '{layer.name}' ({type(layer).__name__})", results))
            return results

        return tf.autograph.experimental.do_not_convert(noted)

    calls = [layer.call for layer in network.layers]
    for layer, call in zip(network.layers, calls, strict=True):
        layer.call = noting(layer, call)
    try:
        yield
    finally:
        for layer, call in zip(network.layers, calls, strict=True):
            layer.call = call
