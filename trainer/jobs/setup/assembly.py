"""Putting a task, its data and the hardware together into runners. Nothing here writes a file."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from data_io import user_datasets
from data_io.base import text, typed
from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.base.splits import TRAIN, VALIDATION
from data_io.order import Order
from data_io.pipeline import Batch, Plan
from data_io.schema import Schema
from data_io.sources.source import Source
from data_io.storage import files
from tasks.adapter import Adapter
from tasks.base import Task
from trainer.cluster import replicas, workers
from trainer.cluster.strategy import Cluster, local
from trainer.engine.gradients import StepOutput, choose_gradient_method
from trainer.engine.input import own_input
from trainer.engine.input.feeding import distribute
from trainer.engine.input.task_input import TaskInput, inspect_input, require_repeatable_evaluation
from trainer.engine.microbatches import Microbatches
from trainer.engine.runners import Evaluator, Trainer
from trainer.engine.state import TrainState
from trainer.jobs.setup import memory, notices, pods, refusals, sampling
from trainer.jobs.setup.sources import Sources
from trainer.model import scores
from trainer.model.building import build_model
from trainer.model.layers import adapted_layers
from trainer.model.model_info import ModelInfo
from trainer.model.network import Network, trace_network
from trainer.model.reference_outputs import ModelProbe
from trainer.rules import Rules
from trainer.settings import Optimization, Settings
from trainer.store import checkpoints, record
from trainer.store.record import RunRecord

_CHECKPOINTS_KEPT = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Assembly:
    settings: Settings
    cluster: Cluster
    sources: Sources
    feed: TaskInput  # Of training.
    microbatch: int
    total_steps: int
    state: TrainState
    # These two are as a run's record has them.
    frozen: dict[str, list[Any]] | None = None
    adapted_layers: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    @property
    def task(self) -> Task:
        return self.feed.task

    @property
    def order(self) -> Order | None:
        return self.feed.plan.order

    @property
    def model_info(self) -> ModelInfo:
        return self.state.network.info

    @property
    def spec(self) -> Batch:
        return self.feed.spec

    @property
    def microbatches(self) -> int:
        return self.settings.replica_batch(self.cluster.replicas) // self.microbatch

    @functools.cached_property
    def probe(self) -> ModelProbe:
        return ModelProbe(self.state.network, self.spec, self.cluster.strategy, self.cluster.device)

    def plan(self, step: int = 0, last_step: int | None = None) -> Plan:
        size = self.settings.global_batch_size
        stop = last_step and last_step * size
        pieces = self.microbatches if self.state.network.reuses_batches else 1
        return dataclasses.replace(
            self.feed.plan, batch_size=self.microbatch * pieces, start=step * size, stop=stop
        )

    def trainer(self, step: int = 0, dataset: Any = None, last_step: int | None = None) -> Trainer:
        """Continues after `step`, at most to `last_step`. A `dataset` replaces the task's input."""
        if dataset is None:
            # A wrapper may drop examples, and then needs some from beyond the run's end.
            plan = self.plan(step, last_step if self.feed.element_spec is None else None)
            dataset = distribute(self.cluster.strategy, self.task, plan)
        return Trainer(
            task=self.task,
            state=self.state,
            dataset=dataset,
            global_batch_size=self.settings.global_batch_size,
            microbatch_count=self.microbatches,
            xla=self.settings.xla,
        )

    def gradients(self) -> Callable[[Batch], tuple[dict[str, np.ndarray], dict[str, float]]]:
        """A function from a global batch to its gradients and metrics. It applies nothing."""
        strategy = self.cluster.strategy
        state = self.state
        size = self.settings.global_batch_size
        method = choose_gradient_method(self.task, state.network, size, state.loss_scale)
        microbatches = Microbatches(method, strategy, self.microbatches, self.settings.xla)

        @tf.function
        def summed_output(replica_batches: Batch) -> StepOutput:
            call = microbatches.forward_and_backward(
                state.network.objectives, lambda: replica_batches
            )

            def replica_step(*args: Any) -> StepOutput:
                output = tf.nest.map_structure(tf.convert_to_tensor, call.function(*args))
                gradients, metrics = replicas.summed(output)
                scale = state.loss_scale.factor()
                return StepOutput(
                    {name: value / scale for name, value in gradients.items()}, metrics
                )

            return strategy.experimental_local_results(strategy.run(replica_step, call.args))[0]

        def of_batch(batch: Batch) -> tuple[dict[str, np.ndarray], dict[str, float]]:
            replica_batches = strategy.experimental_distribute_values_from_function(
                lambda on: replicas.piece(batch, on.replica_id_in_sync_group, self.cluster.replicas)
            )
            output = summed_output(replica_batches)
            gradients = {name: value.numpy() for name, value in output.gradients.items()}
            return gradients, scores.divide_by_weights(tf.nest.map_structure(float, output.metrics))

        return of_batch

    def evaluator(self) -> Evaluator | None:
        plan = Plan.for_evaluation(
            self.sources.validation,
            self.microbatch,
            self.settings.input,
            dataset=self.sources.datasets.get(VALIDATION),
            run_seed=self.settings.seed,
        )
        if not has_evaluation(self.task, plan):
            return None
        return Evaluator(
            task=self.task,
            network=self.state.network,
            strategy=self.cluster.strategy,
            plan=plan,
            weights=self.state.averaged,
            steps_per_loop=self.settings.steps_per_loop,
            global_batch_size=self.settings.global_batch_size,
        )


def settings_for(task: Task, settings: Settings, earlier: RunRecord | None = None) -> Settings:
    rules = _apply_rules(task, earlier)
    if not isinstance(task, Adapter):
        return settings
    options = settings.optimization
    if not rules.explicit_defaults_override_compiled_optimizer:
        usual = Optimization()
        given = [x for x in vars(usual) if getattr(options, x) != getattr(usual, x)]
        options = options.with_given(list(filter(options.is_given, given)))
    return dataclasses.replace(settings, optimization=options).with_optimization(
        task.optimization()
    )


def _apply_rules(task: Task, earlier: RunRecord | None) -> Rules:
    """Returns the run's rules, and tells an adapter its part of them."""
    rules = earlier.rules if earlier else Rules()
    if isinstance(task, Adapter):
        task.disabled_features = rules.disabled_adapter_features
    return rules


def has_evaluation(task: Task, plan: Plan) -> bool:
    return inspect_input(task, plan) is not None


def prepare_task(
    task: Task, sources: Sources, earlier: RunRecord | None, cluster: Cluster | None = None
) -> None:
    """Gives the task its schema and fitted values, and checks the data.

    They are those of the `earlier` run if there is one, and otherwise come from the chief's data.
    """
    _apply_rules(task, earlier)
    present = [source for source in (sources.train, sources.validation) if source is not None]
    for source in present:
        source.check()
    task.schema, task.fitted = (earlier.schema, earlier.fitted) if earlier else (Schema(), {})
    if TRAIN in sources.datasets:
        task.schema = user_datasets.schema_of(sources.datasets[TRAIN])
    if sources.train is not None:
        task.schema = sources.train.schema
        if not earlier:
            task.fitted = text.as_json(task.fit(sources.train))
    if earlier:
        adapted_layers.restore(adapted_layers.in_task(task), earlier.adapted_layers.get("task", {}))
    else:
        task.fitted = workers.from_chief(cluster or local(), task.fitted)
    if isinstance(task, Adapter):
        task.optimization()  # It builds a model for that, which must not first happen in a trace.
    for source in present:
        task.check(source)


def _adapted_layers_of(origin: str) -> Mapping[str, adapted_layers.States]:
    """Those of the run that `init_from` names. Its weights go by its vocabularies."""
    folder = checkpoints.locate(record.run_folder(origin))[0]
    is_run = files.exists(os.path.join(folder, record.RECORD))
    return RunRecord.load(folder).adapted_layers if is_run else {}


def _take_from_chief(layers: Mapping[str, Any], cluster: Cluster) -> adapted_layers.States:
    """Gives the layers the states that they have on the chief, and returns those."""
    states = workers.from_chief(cluster, adapted_layers.states_of(layers))
    adapted_layers.restore(layers, states)
    return states


def training_feed(
    task: Task,
    train: Source | None,
    settings: Settings,
    batch_size: int,
    order: Order | None = None,
    dataset: tf.data.Dataset | None = None,
) -> TaskInput:
    """In a new order, unless given the one that a run already has."""
    if train is not None:
        order = sampling.order_for(task, train, settings, order)
    plan = Plan.for_training(
        train, batch_size, seed=settings.seed, order=order, options=settings.input, dataset=dataset
    )
    if (feed := inspect_input(task, plan)) is None:
        raise UserError("No data was given. Pass --data.")
    return feed


def assemble(
    task: Task,
    sources: Sources,
    settings: Settings,
    cluster: Cluster,
    earlier: RunRecord | None = None,
    initialize: Callable[[Network], None] | None = None,
) -> Assembly:
    """Builds the model with new weights. `earlier` is the record of a run to be resumed."""
    typed.check_fields(task)
    settings = sampling.with_usual(task, sources.train, settings_for(task, settings, earlier))
    refusals.require_used_optimization(settings, earlier)
    if settings.keep_checkpoints is None:
        keep = earlier.settings["keep_checkpoints"] if earlier else _CHECKPOINTS_KEPT
        settings = dataclasses.replace(settings, keep_checkpoints=keep)
    train, asked, strategy = sources.train, settings, cluster.strategy
    if cluster.remote_input:
        settings = pods.fit_settings(settings, train)
    share = settings.replica_batch(cluster.replicas)
    prepare_task(task, sources, earlier, cluster)
    task_layers = adapted_layers.in_task(task)
    if settings.init_from and not earlier:
        adapted_layers.restore(task_layers, _adapted_layers_of(settings.init_from).get("task", {}))
    task_layer_states = _take_from_chief(task_layers, cluster)
    feed = training_feed(
        task,
        train,
        settings,
        share,
        earlier.order if earlier else None,
        sources.datasets.get(TRAIN),
    )
    spec = feed.spec  # It refuses input that cannot be batched, before any is read.
    if earlier is None:
        refusals.require_graph_randomness(feed)
        own_input.require_use_of_data(feed, "--data")
    feed = own_input.with_seeking_and_sharding(feed, settings.global_batch_size, cluster.hosts)
    rules = earlier.rules if earlier else Rules()
    if feed.plan.has_fields and rules.checks_repeatable_evaluation:
        require_repeatable_evaluation(task)
    total_steps = sampling.total_steps(task, train, settings)
    precision = settings.precision_on(cluster.device)
    microbatch = memory.choose_microbatch(task, spec, settings, cluster, earlier)
    # Neither XLA nor recomputation can exchange statistics between replicas in mid-step.
    can_synchronize = cluster.replicas == 1 or not (settings.xla or settings.recompute)
    model = build_model(
        task,
        spec,
        strategy,
        seed=settings.seed,
        precision=precision,
        recomputes=settings.recompute,
        synchronizes_batch_norm=can_synchronize and rules.synchronizes_batch_norm,
        rules=rules,
    )
    model_layers = adapted_layers.in_model(model.layers)
    frozen = earlier.frozen if earlier else None
    if earlier:
        adapted_layers.restore(model_layers, earlier.adapted_layers.get("model", {}))
    if frozen:
        model.freeze(frozen)
    states_as_built, frozen_as_built = _take_from_chief(model_layers, cluster), model.frozen_parts()
    network = trace_network(task, model, spec, strategy)
    if initialize:
        initialize(network)
        model.refresh_constants()
    model_layer_states = _take_from_chief(model_layers, cluster)
    if model.frozen_parts() != frozen_as_built:
        frozen = model.frozen_parts()
    if (model_layer_states, model.frozen_parts()) != (states_as_built, frozen_as_built):
        network = trace_network(task, model, spec, strategy)
    parts = Assembly(
        settings=settings,
        cluster=cluster,
        sources=sources,
        feed=feed,
        microbatch=microbatch,
        total_steps=total_steps,
        frozen=frozen,
        adapted_layers={"task": task_layer_states, "model": model_layer_states},
        state=TrainState(
            network,
            strategy,
            settings.optimization,
            total_steps,
            optimization_by_objective=settings.objectives,
        ),
    )
    if cluster.is_chief:
        for notice in (
            *notices.about_the_adapter(parts),
            *notices.about_the_model(parts),
            *notices.about_the_input(parts),
            *notices.about_the_images(parts),
            *notices.about_the_storage(parts, asked.run_bytes),
        ):
            say(notice)
    return parts
