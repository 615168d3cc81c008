"""Putting a task, its data and the hardware together, ready to train. It writes no file."""

import dataclasses
import functools
import os
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base import typed
from data_io.base.console import say
from data_io.base.splits import TRAIN
from data_io.order import Bucketed, Order
from data_io.pipeline import Batch, Plan
from data_io.storage import files
from data_io.virtual_batches import BatchLayout
from tasks.base import Task, row_format_of
from trainer.cluster import workers
from trainer.cluster.coordination import Cluster
from trainer.engine import xla
from trainer.engine.gradients import GradientMethod, choose_gradient_method
from trainer.engine.input import own_input, sequence_trials, sequences
from trainer.engine.input.feeding import distribute
from trainer.engine.input.task_input import TaskInput, inspect_input, require_repeatable_evaluation
from trainer.engine.runners import Evaluator, Trainer
from trainer.engine.state import TrainState
from trainer.jobs.setup import memory, notices, pods, refusals, sampling, task_setup
from trainer.jobs.setup.model_setup import Initializer, build_training_model
from trainer.jobs.setup.sources import Sources
from trainer.jobs.setup.virtual_batches import MicrobatchPlanner, with_virtual_batch_size
from trainer.model.layers import adapted_layers
from trainer.model.network import Network
from trainer.model.reference_outputs import ModelProbe
from trainer.settings import Settings
from trainer.store import checkpoints, record
from trainer.store.record import RunRecord

_DEFAULT_CHECKPOINTS_KEPT = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Assembly:
    """A run's data, model and optimizers on its hardware. It makes trainers and evaluators."""

    settings: Settings  # With the choices of the task and of the hardware filled in.
    cluster: Cluster
    sources: Sources
    training_input: TaskInput
    microbatch_size: int
    layout: BatchLayout | None  # None if any replica may hold any example.
    total_steps: int
    state: TrainState
    # These two are as a run's record has them.
    frozen: dict[str, list[Any]] | None
    adapted_layers: dict[str, dict[str, Any]]

    @property
    def task(self) -> Task:
        return self.training_input.task

    @property
    def order(self) -> Order | None:
        return self.training_input.plan.order

    @property
    def spec(self) -> Batch:
        return self.training_input.spec

    @property
    def network(self) -> Network:
        return self.state.network

    @property
    def identity(self) -> dict[str, Any]:
        """What a resume may not change of the model, and of the rows of a task's sequences."""
        rows = self.training_input.plan.source
        if rows is None or not row_format_of(self.task):
            return self.network.info.identity
        return self.network.info.identity | {"tokenized training data": rows.fingerprint()}

    @property
    def microbatch_planner(self) -> MicrobatchPlanner:
        return MicrobatchPlanner(self.network, self.training_input, self.settings, self.cluster)

    @property
    def microbatch_count(self) -> int:
        """How many microbatches each replica runs in a step."""
        copies = self.layout.copies if self.layout else 1
        return self.settings.replica_batch(self.cluster.replicas) * copies // self.microbatch_size

    @property
    def trainable_weight_count(self) -> int:
        return sum(variable.shape.num_elements() for variable in self.network.trainable.values())

    def gradient_method(self) -> GradientMethod:
        """The method that `trainer` uses."""
        return choose_gradient_method(
            self.task,
            self.network,
            self.settings.global_batch_size,
            self.state.loss_scale,
            self.layout,
            self.microbatch_count,
        )

    @functools.cached_property
    def probe(self) -> ModelProbe:
        return ModelProbe(self.network, self.spec, self.cluster.strategy, self.cluster.device)

    def plan(self, step: int = 0, last_step: int | None = None) -> Plan:
        """The plan of the training input that follows `step`. It ends at `last_step`, if given."""
        global_batch_size = self.settings.global_batch_size
        batch_size = self.microbatch_size
        if self.network.reuses_batches or isinstance(self.order, Bucketed):
            batch_size *= self.microbatch_count
        return dataclasses.replace(
            self.training_input.plan,
            batch_size=batch_size,
            layout=self.layout,
            start=step * global_batch_size,
            stop=None if last_step is None else last_step * global_batch_size,
        )

    def names_at(self, positions: np.ndarray) -> list[str]:
        """The names of the examples at these positions. Only for an input that `keeps_order`."""
        source = self.training_input.source
        assert source is not None and self.order
        return source.names(self.order.indexes(tf.constant(positions, tf.int64)).numpy())

    def trainer(self, step: int = 0, dataset: Any = None, last_step: int | None = None) -> Trainer:
        """Makes a trainer that goes on after `step`, at most to `last_step`.

        A `dataset` takes the place of the task's input.
        """
        if dataset is None:
            overrides_input_fn = self.training_input.element_spec is not None
            if overrides_input_fn:
                # A wrapper may drop examples, and then needs some from beyond the run's end.
                last_step = None
            dataset = distribute(self.cluster.strategy, self.task, self.plan(step, last_step))
        # One small virtual batch does not keep a CPU's cores busy.
        has_room = self.cluster.device == "CPU" and self.settings.microbatch_size is None
        return Trainer(
            task=self.task,
            state=self.state,
            dataset=dataset,
            global_batch_size=self.settings.global_batch_size,
            microbatch_count=self.microbatch_count,
            xla=self.settings.xla is True,
            layout=self.layout,
            microbatches_at_once=2 if has_room and self.microbatch_count % 2 == 0 else 1,
            rows=self._training_rows(),
        )

    def _training_rows(self) -> sequences.TrainingRows | None:
        rows = self.training_input.source
        if not (
            row_format_of(self.task) and rows and self.order and self.training_input.keeps_order
        ):
            return None
        return sequences.TrainingRows(self.task, rows, self.order, self.settings.global_batch_size)

    def evaluators(self) -> dict[str, Evaluator]:
        """Makes an evaluator of each validation set, by its split. The first picks the best."""
        evaluators = {split: self.evaluator(split) for split in self.sources.validation_splits}
        return {split: evaluator for split, evaluator in evaluators.items() if evaluator}

    def evaluator(self, split: str | None = None) -> Evaluator | None:
        """Makes that of one validation set, by default the first. None if there is no such data."""
        split = split or self.sources.validation_splits[0]
        plan = Plan.for_evaluation(
            self.sources.validations.get(split),
            self.microbatch_size,
            self.settings.input,
            dataset=self.sources.datasets.get(split),
            run_seed=self.settings.seed,
        )
        if inspect_input(self.task, plan) is None:
            return None
        return Evaluator(
            task=self.task,
            network=self.network,
            strategy=self.cluster.strategy,
            plan=plan,
            weights=self.state.averaged,
            steps_per_loop=self.settings.steps_per_loop,
            global_batch_size=self.settings.global_batch_size,
        )


def assemble(
    task: Task,
    sources: Sources,
    settings: Settings,
    cluster: Cluster,
    stored_run: RunRecord | None = None,
    initialize: Initializer | None = None,
) -> Assembly:
    """Prepares the task and its input, and builds the model and the optimizers with new weights.

    Args:
        task: It gets its schema and its fitted values here.
        sources: The opened data.
        settings: The user's settings.
        cluster: The hardware. All its workers must call this together.
        stored_run: The record of a run that is being resumed. The caller restores its checkpoint.
        initialize: It sets the initial weights, once the model is built.

    Raises:
        UserError: If the task, the data and the settings do not make a run that keeps Lockstep's
            guarantees.
    """
    # The settings.
    typed.check_fields(task)
    is_size_given = settings.virtual_batch_size is not None
    settings = _complete_settings(task, sources, settings, stored_run)
    settings = xla.resolve_auto_for_hardware(settings, cluster, stored_run)
    requested_run_bytes = settings.run_bytes
    if cluster.remote_input:
        settings = pods.fit_settings(settings, sources.train)
    replica_batch_size = settings.replica_batch(cluster.replicas)

    # The task and its input.
    task_setup.prepare_task(task, sources, stored_run, cluster)
    task_layers = adapted_layers.in_task(task)
    if settings.init_from and not stored_run:
        adapted_layers.restore(task_layers, _task_layer_states_of(settings.init_from))
    task_layer_states = task_setup.adapt_like_the_chief(task_layers, cluster)
    with workers.sharing_data_work(cluster):
        rows = sequences.open_rows_for(task, sources.train)
        for validation in sources.validations.values():
            sequences.open_rows_for(task, validation)  # Fills the cache, while all are here.
    training_input = task_setup.inspect_training_input(
        task,
        rows,
        settings,
        replica_batch_size,
        order=stored_run.order if stored_run else None,
        dataset=sources.datasets.get(TRAIN),
    )
    spec = training_input.spec  # This refuses input that cannot be batched, before any is read.
    training_input = _checked_and_sharded(training_input, settings, cluster, stored_run)
    if settings.bitwise:
        training_input.plan = training_input.plan_for_equal_bits()
    total_steps = sampling.total_steps(task, rows, settings)
    refusals.require_few_kept_checkpoints(settings, total_steps)

    # The model and the optimizers.
    microbatch_limit = memory.microbatch_limit(training_input, settings, cluster, stored_run)
    model = build_training_model(task, spec, settings, cluster, stored_run, initialize)
    if rows is not None and rows is not sources.train and stored_run is None:
        sequence_trials.require_unchanged_loss(task, model.network, rows, cluster)
    settings = xla.resolve_for_model(settings, task, model.network, spec)
    planner = MicrobatchPlanner(model.network, training_input, settings, cluster)
    option = planner.choose(microbatch_limit, is_size_given, is_resume=stored_run is not None)
    state = TrainState(
        model.network,
        cluster.strategy,
        settings.optimization,
        total_steps,
        optimization_by_objective=settings.objectives,
        keeps_sparse_gradients=planner.keeps_sparse_gradients,
        shard_optimizer=settings.shard_optimizer,
        skip_steps_over=settings.skip_steps_over,
    )

    if cluster.is_chief:
        for notice in (
            *notices.about_the_model(model.network, settings, cluster, option.microbatch_size),
            *notices.about_virtual_batches(planner, option),
            *notices.about_the_input(training_input, cluster),
            *notices.about_the_storage(training_input, settings, requested_run_bytes),
        ):
            say(notice)
    return Assembly(
        settings=settings,
        cluster=cluster,
        sources=sources,
        training_input=training_input,
        microbatch_size=option.microbatch_size,
        layout=option.layout,
        total_steps=total_steps,
        state=state,
        frozen=model.frozen,
        adapted_layers={"task": task_layer_states, "model": model.adapted_layers},
    )


def _complete_settings(
    task: Task, sources: Sources, settings: Settings, stored_run: RunRecord | None
) -> Settings:
    """Fills in the settings that the user left to the task or to the stored run."""
    settings = task_setup.with_adapter_optimization(task, settings, stored_run)
    settings = sampling.resolve_auto_settings(task, sources.train, settings)
    settings = with_virtual_batch_size(settings, stored_run)
    refusals.require_used_optimization(settings, stored_run)
    if settings.keep_checkpoints is None:
        keep = stored_run.settings["keep_checkpoints"] if stored_run else _DEFAULT_CHECKPOINTS_KEPT
        settings = dataclasses.replace(settings, keep_checkpoints=keep)
    return settings


def _task_layer_states_of(init_from: str) -> adapted_layers.States:
    """The vocabularies and statistics of the run that `init_from` names. Its weights need them."""
    folder, _ = checkpoints.locate(record.resolve_model_dir(init_from))
    if not files.exists(os.path.join(folder, record.RECORD)):
        return {}
    return RunRecord.load(folder).adapted_layers.get("task", {})


def _checked_and_sharded(
    training_input: TaskInput, settings: Settings, cluster: Cluster, stored_run: RunRecord | None
) -> TaskInput:
    """Refuses input that would silently mislead, and plans how a task's own seeks and shards."""
    if stored_run is None:
        refusals.require_graph_randomness(training_input)
        own_input.require_use_of_data(training_input, "--data")
    training_input = own_input.with_seeking_and_sharding(
        training_input, settings.global_batch_size, cluster.hosts
    )
    rules = task_setup.rules_of(stored_run)
    if training_input.plan.has_fields and rules.checks_repeatable_evaluation:
        require_repeatable_evaluation(training_input.task)
    return training_input
