"""A start's entry in the run's record, and the checks that come before it is written."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Mapping
from typing import Any

from data_io.base import text
from data_io.base.optional import with_defaults
from data_io.base.splits import VALIDATION
from data_io.dataset import Data
from data_io.pipeline import Plan
from tasks.base import Task
from tasks.protocols import (
    KerasMetrics,
)
from trainer.engine.optim import optimizers
from trainer.engine.runners import Evaluator
from trainer.jobs.evaluate import task_changes
from trainer.jobs.setup import behaviour, memory, sources
from trainer.jobs.setup.assembly import Assembly
from trainer.model import model_info
from trainer.model.randomness.augmentation import IN_EVALUATION
from trainer.monitor import Monitor
from trainer.settings import Settings
from trainer.store.examples import Examples
from trainer.store.fingerprints import Behaviour
from trainer.store.history import AUGMENTATION, TRAINING_INPUT, VALIDATION_INPUT, Period
from trainer.store.metrics import read_lines
from trainer.store.progress import Progress
from trainer.store.record import RunRecord


def identity(task: Task, opened: sources.Sources, settings: Settings) -> dict[str, Any]:
    """What a resume may not change, as far as that is known before the model is built."""
    if opened.train is not None:
        task.schema = opened.train.schema
    usual = optimizers.display_name(settings.optimization)
    kinds = {
        name: optimizers.display_name(options) for name, options in settings.objectives.items()
    }
    others = [f"{kind} for {name}" for name, kind in sorted(kinds.items()) if kind != usual]
    return {
        **model_info.task_identity(task),
        **sources.identity(opened.train),
        "SEED": settings.seed,
        "GLOBAL_BATCH_SIZE": settings.global_batch_size,
        "optimizer": ", ".join([usual, *others]),
    }


def monitor(parts: Assembly) -> Monitor:
    if parts.settings.monitor:
        return Monitor.parse(parts.settings.monitor)
    return Monitor(parts.task.monitor, parts.task.higher_is_better)


def require_monitored_figure(folder: str, parts: Assembly, evaluator: Evaluator) -> None:
    """Only an evaluation shows what `summarize` gives, so a new name in the settings costs one."""
    known, wanted = {"step", "examples", *parts.model_info.training_metrics}, monitor(parts)
    known = {
        name
        for name in (*known, *with_defaults(parts.task, KerasMetrics).keras_metrics())
        if name.isprintable()
    }
    known |= {"model_loss"} if parts.state.network.inference_facts.has_model_losses else set()
    if type(parts.task).summarize is Task.summarize:
        wanted.require_among(known)
    elif wanted.name not in known and wanted.name != parts.task.monitor:
        logged = [line for line in read_lines(folder) if line["split"] == VALIDATION]
        is_logged = bool(logged) and wanted.name in logged[-1]
        wanted.rank(logged[-1] if is_logged else evaluator.run().require_finite().figures)


def behaviour_of(parts: Assembly, evaluator: Evaluator | None) -> Behaviour:
    task, network, feed = parts.task, parts.state.network, parts.feed
    measured = task_changes.measure(
        task, network, parts.spec, parts.model_info, parts.probe, parts.sources.validation
    )
    measured[AUGMENTATION] = behaviour.of_preprocess(task, feed.preprocess_trace)
    measured[TRAINING_INPUT] = task_changes.of_input(feed)
    if evaluator and evaluator.feed:
        measured[VALIDATION_INPUT] = task_changes.of_input(evaluator.feed)
    return measured


def period(
    parts: Assembly,
    progress: Progress,
    configured: Mapping[str, Any],
    examples: Examples | None,
    measured: Behaviour,
) -> Period:
    validation, trained_on = parts.sources.validation, None
    if examples and validation is not None:
        with sources.naming_bad_examples(sources.Sources(None, validation)):
            trained_on = examples.count_in(validation)
    return Period(
        progress.step,
        settings=text.as_json(parts.settings.to_json()),
        task={**_constructor_arguments(parts.task), **configured, **_plain_fields(parts.task)},
        total_steps=parts.total_steps,
        monitor=str(monitor(parts)),
        validation=text.as_json(sources.identity(validation)),
        trained_on=trained_on,
        scores_its_start=progress.unscored,
        workers=parts.cluster.workers,
        behaviour=measured,
    )


def _constructor_arguments(task: Task) -> dict[str, Any]:
    """Those that it keeps under their own names, as plain values."""
    arguments = {}
    for name in inspect.signature(type(task).__init__).parameters:
        value = vars(task).get(name, vars(task).get(f"_{name}"))
        if isinstance(value, str | int | float | os.PathLike):
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            arguments[f"{type(task).__name__}.{name}"] = value
    return arguments


def _plain_fields(task: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for field in dataclasses.fields(task) if dataclasses.is_dataclass(task) else ():
        with contextlib.suppress(AttributeError, TypeError, ValueError):  # Such as a function.
            if field.init:
                value = text.as_json(getattr(task, field.name))
                found[f"{type(task).__name__}.{field.name}"] = value
    return found


def new_record(
    parts: Assembly,
    known: dict[str, Any],
    periods: list[Period],
    data: Data | None,
    eval_data: Data | None,
    earlier: RunRecord | None,
    evaluator: Evaluator | None,
) -> RunRecord:
    evaluated = evaluator.feed if evaluator else None
    if evaluated is None:  # An export must still know what evaluation would do.
        plan = Plan.for_evaluation(
            parts.feed.source,
            parts.microbatch,
            parts.settings.input,
            dataset=parts.feed.plan.dataset,
        )
        plan = dataclasses.replace(plan, augmentation=IN_EVALUATION)
        evaluated = dataclasses.replace(parts.feed, plan=plan)
    return RunRecord(
        schema=parts.task.schema,
        fitted=parts.task.fitted,
        order=parts.order,
        identity=known | parts.model_info.identity,
        validation=periods[-1].validation,
        data=sources.location(data),
        eval_data=sources.location(eval_data),
        settings=periods[-1].settings,
        total_steps=parts.total_steps,
        monitor=monitor(parts),
        microbatch={
            "size": parts.microbatch,
            "reason": memory.grounds(parts.settings, parts.cluster),
        },
        starts=[*earlier.starts] if earlier else [],
        features=evaluated.origin_of_features(),
        rules=parts.state.network.rules,
        frozen=parts.frozen,
        history=periods,
        adapted_layers=parts.adapted_layers,
    )
