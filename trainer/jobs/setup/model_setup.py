"""Building a run's model: with its initial weights, or as a stored run had set it up."""

from collections.abc import Callable
from typing import Any, NamedTuple

from data_io.base.errors import UserError
from data_io.pipeline import Batch
from tasks.base import Task
from trainer.cluster.coordination import Cluster
from trainer.jobs.setup.task_setup import adapt_like_the_chief, rules_of
from trainer.model.building import BuiltModel, build_model
from trainer.model.layers import adapted_layers
from trainer.model.model_info import FROZEN_WEIGHTS, digest_of_weights
from trainer.model.network import Network, trace_network
from trainer.settings import Settings
from trainer.store.record import RunRecord

Initializer = Callable[[Network], None]


class TrainingModel(NamedTuple):
    """A model that is ready to train, with what the run must record to set it up again."""

    network: Network
    frozen: dict[str, list[Any]] | None  # None if it is frozen just as the task builds it.
    adapted_layers: adapted_layers.States


def build_training_model(
    task: Task,
    spec: Batch,
    settings: Settings,
    cluster: Cluster,
    stored_run: RunRecord | None,
    initialize: Initializer | None,
) -> TrainingModel:
    """Builds, traces and initializes the model. It restores no checkpoint."""
    rules = rules_of(stored_run)
    # Neither XLA nor recomputation can exchange statistics between replicas in mid-step.
    can_synchronize = cluster.replicas == 1 or not (settings.xla or settings.recompute)
    built = build_model(
        task,
        spec,
        cluster.strategy,
        seed=settings.seed,
        precision=settings.precision_on(cluster.device),
        recomputes=settings.recompute,
        virtual_batch_size=settings.virtual_batch_size,
        is_bitwise=settings.bitwise,
        synchronizes_batch_norm=can_synchronize and rules.synchronizes_batch_norm,
        rules=rules,
    )
    if stored_run:
        restore_model_setup(built, stored_run)

    layers = adapted_layers.in_model(built.layers)
    states_as_traced = adapt_like_the_chief(layers, cluster)
    frozen_as_traced = built.frozen_parts()
    network = trace_network(task, built, spec, cluster.strategy)

    if initialize:
        initialize(network)
        built.refresh_constants()
        _require_frozen_weights_as_built(task, network)

    # Initializing may adapt or freeze layers, and the trace is then out of date.
    states = adapt_like_the_chief(layers, cluster)
    frozen = stored_run.frozen if stored_run else None
    was_frozen_anew = built.frozen_parts() != frozen_as_traced
    if was_frozen_anew:
        frozen = built.frozen_parts()
    if was_frozen_anew or states != states_as_traced:
        network = trace_network(task, built, spec, cluster.strategy)
    return TrainingModel(network, frozen, states)


def _require_frozen_weights_as_built(task: Task, network: Network) -> None:
    rebuilt = network.rebuilt_variables
    if rebuilt and digest_of_weights(rebuilt) != network.info.identity[FROZEN_WEIGHTS]:
        raise UserError(
            f"{type(task).__name__}.initialize changes frozen weights, which no checkpoint would "
            "hold. Set them in `build_model`, or turn `rebuilds_frozen_weights` off."
        )


def restore_model_setup(built: BuiltModel, run: RunRecord) -> None:
    """Restores what no checkpoint holds: what `adapt` taught layers, and what the run froze."""
    states = run.adapted_layers.get("model", {})
    adapted_layers.restore(adapted_layers.in_model(built.layers), states)
    if run.frozen:
        built.freeze(run.frozen)
