"""Describing a run for run.json: its identity, the period that begins now, and the whole record."""

import contextlib
import dataclasses
import inspect
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from data_io.base import json_values
from data_io.dataset import Data
from data_io.pipeline import Plan
from tasks.base import Task
from trainer import validation_sets
from trainer.engine.input.task_input import TaskInput
from trainer.engine.optim import optimizers
from trainer.engine.runners import Evaluator
from trainer.jobs.setup import behaviour, memory
from trainer.jobs.setup.assembly import Assembly
from trainer.jobs.setup.bad_examples import naming_bad_examples
from trainer.jobs.setup.sources import Sources, data_identity, data_path
from trainer.model import model_info
from trainer.model.randomness.augmentation import IN_EVALUATION
from trainer.monitor import Monitor
from trainer.settings import Settings
from trainer.store.examples import RunExamples
from trainer.store.fingerprints import Behaviour
from trainer.store.history import AUGMENTATION, TRAINING_INPUT, VALIDATION_INPUT, Period
from trainer.store.progress import Progress
from trainer.store.record import RunRecord


def job_identity(task: Task, sources: Sources, settings: Settings) -> dict[str, Any]:
    """What a resume may not change, as far as that is known before the model is built."""
    optimizer = _describe_optimizers(settings)
    return {
        **model_info.task_identity(task),
        **data_identity(sources.train),
        "SEED": settings.seed,
        "GLOBAL_BATCH_SIZE": settings.global_batch_size,
        "optimizer": optimizer,
    }


def _describe_optimizers(settings: Settings) -> str:
    default_kind = optimizers.display_name(settings.optimization)
    descriptions = [default_kind]
    for objective in sorted(settings.objectives):
        kind = optimizers.display_name(settings.objectives[objective])
        if kind != default_kind:
            descriptions.append(f"{kind} for {objective}")
    return ", ".join(descriptions)


def monitor_of(assembly: Assembly) -> Monitor:
    """The metric that chooses the best checkpoint: that of the settings, or else the task's."""
    if not assembly.settings.monitor:
        return Monitor(assembly.task.monitor, assembly.task.higher_is_better)
    monitor = Monitor.parse(assembly.settings.monitor)
    _, metric = validation_sets.split_and_metric(monitor.name, assembly.sources.validation_splits)
    return Monitor(metric, monitor.higher_is_better)


def fingerprint_run(assembly: Assembly, evaluator: Evaluator | None) -> Behaviour:
    """Fingerprints the task's functions, and its input in training and in validation."""
    task = assembly.task
    training_input = assembly.training_input
    fingerprints = behaviour.fingerprint_task(
        task, assembly.network, assembly.spec, assembly.probe, assembly.sources.validation
    )
    fingerprints[AUGMENTATION] = behaviour.fingerprint_preprocess(
        task, assembly.spec, training_trace=training_input.preprocess_trace
    )
    fingerprints[TRAINING_INPUT] = behaviour.fingerprint_input(training_input)
    if evaluator and evaluator.feed:
        fingerprints[VALIDATION_INPUT] = behaviour.fingerprint_input(evaluator.feed)
    return fingerprints


def new_period(
    assembly: Assembly,
    progress: Progress,
    *,
    configured_values: Mapping[str, Any],
    examples: RunExamples | None,
    fingerprints: Behaviour,
) -> Period:
    """Describes the period that begins after `progress.step`."""
    task = assembly.task
    validation = assembly.sources.validation
    trained_on = None
    if examples and validation is not None:
        with naming_bad_examples(validation):
            trained_on = examples.count_in(validation)
    return Period(
        progress.step,
        settings=json_values.json_round_trip(assembly.settings.to_json()),
        task={**_constructor_arguments(task), **configured_values, **_dataclass_fields(task)},
        total_steps=assembly.total_steps,
        monitor=str(monitor_of(assembly)),
        validation=json_values.json_round_trip(data_identity(validation)),
        trained_on=trained_on,
        scores_its_start=progress.needs_evaluation,
        workers=assembly.cluster.workers,
        behaviour=fingerprints,
        validation_split=assembly.sources.validation_splits[0],
        other_validations=json_values.json_round_trip(other_validations_identity(assembly.sources)),
    )


def other_validations_identity(sources: Sources) -> dict[str, Any]:
    return {split: data_identity(source) for split, source in sources.other_validations.items()}


def _constructor_arguments(task: Task) -> dict[str, Any]:
    """The plain values that the task keeps under the names of its constructor's parameters."""
    attributes = vars(task)
    arguments = {}
    for name in inspect.signature(type(task).__init__).parameters:
        value = attributes.get(name, attributes.get(f"_{name}"))
        if isinstance(value, os.PathLike):
            arguments[f"{type(task).__name__}.{name}"] = os.fspath(value)
        elif isinstance(value, str | int | float):
            arguments[f"{type(task).__name__}.{name}"] = value
    return arguments


def _dataclass_fields(task: Any) -> dict[str, Any]:
    """The arguments of a task that is a dataclass, as far as JSON can hold them."""
    if not dataclasses.is_dataclass(task):
        return {}
    values = {}
    for field in dataclasses.fields(task):
        if field.init:
            with contextlib.suppress(AttributeError, TypeError, ValueError):  # Such as a function.
                value = json_values.json_round_trip(getattr(task, field.name))
                values[f"{type(task).__name__}.{field.name}"] = value
    return values


def new_record(
    assembly: Assembly,
    identity: dict[str, Any],
    periods: list[Period],
    *,
    data: Data | None = None,
    eval_sets: Mapping[str, Data] | None = None,
    stored_run: RunRecord | None = None,
    evaluator: Evaluator | None = None,
) -> RunRecord:
    """Makes the content of run.json. `identity` is the job's, to which the model's is added."""
    evaluation_input = evaluator.feed if evaluator else None
    if evaluation_input is None:  # An export must still know what evaluation would do.
        evaluation_input = _as_in_evaluation(assembly)
    eval_paths = {split: data_path(each) for split, each in (eval_sets or {}).items()}
    return RunRecord(
        schema=assembly.task.schema,
        fitted=assembly.task.fitted,
        order=assembly.order,
        identity=identity | assembly.identity,
        validation=periods[-1].validation,
        data=data_path(data),
        eval_data=next(iter(eval_paths.values()), None),
        settings=periods[-1].settings,
        total_steps=assembly.total_steps,
        monitor=monitor_of(assembly),
        microbatch={
            "size": assembly.microbatch_size,
            "reason": memory.microbatch_conditions(assembly.settings, assembly.cluster),
        },
        starts=list(stored_run.starts) if stored_run else [],
        features=evaluation_input.origin_of_features(),
        rules=assembly.network.rules,
        frozen=assembly.frozen,
        history=periods,
        adapted_layers=assembly.adapted_layers,
        named_eval_data={
            validation_sets.name_of(split): path
            for split, path in eval_paths.items()
            if validation_sets.name_of(split)
        },
    )


def weight_norms(assembly: Assembly) -> dict[str, float]:
    """The norm of each of the model's variables that is made of finite floats."""
    norms = {}
    for name, variable in assembly.network.variables.items():
        if variable.dtype.is_floating:
            values = assembly.cluster.strategy.experimental_local_results(variable)[0].value()
            flat = np.asarray(values).ravel()
            norms[name] = math.sqrt(np.einsum("i,i", flat, flat, dtype=float, casting="unsafe"))
    return {name: norm for name, norm in norms.items() if math.isfinite(norm)}


def _as_in_evaluation(assembly: Assembly) -> TaskInput:
    """The training input, planned as it would be if it were evaluated."""
    training_input = assembly.training_input
    plan = Plan.for_evaluation(
        training_input.source,
        assembly.microbatch_size,
        assembly.settings.input,
        dataset=training_input.plan.dataset,
    )
    plan = dataclasses.replace(plan, augmentation=IN_EVALUATION)
    return dataclasses.replace(training_input, plan=plan)
