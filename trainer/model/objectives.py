"""Resolves a task's `objectives` to the names of variables. Each is trained by exactly one."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from data_io.base.errors import UserError, abridged, suggest
from data_io.base.optional import with_defaults
from tasks.base import Task
from tasks.objectives import MovingAverage, Objective
from tasks.protocols import CustomLosses
from trainer.model import variables


@dataclasses.dataclass(frozen=True)
class ResolvedObjective:
    """A `tasks.Objective` with the names of its variables."""

    name: str  # Empty if the task names no objectives, and so has one for everything.
    terms: Sequence[str]
    variables: Sequence[str]
    every: int = 1

    def qualify(self, name: str) -> str:
        """The name of this objective's own learning rate or optimizer, in logs and checkpoints."""
        return f"{name}/{self.name}" if self.name else name


@dataclasses.dataclass(frozen=True)
class AveragedVariable:
    """One variable of a `tasks.MovingAverage`."""

    name: str
    source_name: str  # Of the variable that it follows.
    decay: float | Callable[[tf.Tensor], tf.Tensor]


def resolve_objectives(
    task: Task,
    model: Any,
    term_names: Sequence[str],
    all_variables: Mapping[str, tf.Variable],
    trainable_names: Sequence[str],
) -> tuple[list[ResolvedObjective], list[AveragedVariable]]:
    """Calls the task's `objectives`, and checks them.

    Args:
        task: The task.
        model: Its Keras model.
        term_names: The keys of what its `losses` returns.
        all_variables: By name, in the order of their creation, by which averages are paired.
        trainable_names: Those that Keras would train.

    Raises:
        UserError: If a term or a trainable variable is in no objective, or a variable in several.
    """
    where = f"{type(task).__name__}.objectives"
    declared = with_defaults(task, CustomLosses).objectives(model)
    if not isinstance(declared, Mapping) or not all(
        isinstance(entry, Objective | MovingAverage) for entry in declared.values()
    ):
        raise UserError(f"{where} must return a dict of named Objectives and MovingAverages.")

    averaged_variables = []
    for entry in declared.values():
        if isinstance(entry, MovingAverage):
            averaged_variables += _pair_variables(where, entry, all_variables)
    averaged_names = {average.name for average in averaged_variables}
    trained_names = [name for name in trainable_names if name not in averaged_names]

    objectives = []
    for objective_name, entry in declared.items():
        if isinstance(entry, Objective):
            members = set(_variable_names(where, entry.variables, all_variables))
            names = [name for name in trained_names if name in members]
            objectives.append(ResolvedObjective(objective_name, entry.terms, names, entry.every))
    if not objectives:
        return [ResolvedObjective("", term_names, trained_names)], averaged_variables

    _require_every_term(where, objectives, term_names)
    _require_each_variable_once(where, objectives, trained_names)
    return objectives, averaged_variables


def _variable_names(where: str, owners: Any, all_variables: Mapping[str, tf.Variable]) -> list[str]:
    """`owners` is a layer, a model or a variable, or a list of those."""
    members: list[Any] = []
    for owner in tf.nest.flatten(owners):
        if variables.is_variable(owner):
            members.append(owner)
        elif hasattr(owner, "weights"):
            members += owner.weights
        else:
            raise UserError(
                f"{where} has {owner!r} for variables. Give layers, models or variables."
            )
    return variables.names_of(all_variables, members)


def _pair_variables(
    where: str, average: MovingAverage, all_variables: Mapping[str, tf.Variable]
) -> list[AveragedVariable]:
    names = _variable_names(where, average.variables, all_variables)
    source_names = _variable_names(where, average.of, all_variables)
    shapes = [tuple(all_variables[name].shape) for name in names]
    source_shapes = [tuple(all_variables[name].shape) for name in source_names]
    if not names or shapes != source_shapes:
        raise UserError(
            f"{where} has a MovingAverage of the shapes [{abridged(shapes, 4)}], which is to "
            f"follow [{abridged(source_shapes, 4)}]. Build both alike, and call both in the model."
        )
    return [
        AveragedVariable(name, source_name, average.decay)
        for name, source_name in zip(names, source_names, strict=True)
        if name != source_name  # The two may share a layer.
    ]


def _require_every_term(
    where: str, objectives: Sequence[ResolvedObjective], term_names: Sequence[str]
) -> None:
    for objective in objectives:
        for term in objective.terms:
            if term not in term_names:
                fix = suggest(term, term_names)
                raise UserError(f"{where}: `losses` gives no term '{term}'. {fix}")
        if not (objective.terms and objective.variables):
            raise UserError(f"{where}: '{objective.name}' needs a term and a trainable variable.")
    used_terms = {term for objective in objectives for term in objective.terms}
    if unused := [term for term in term_names if term not in used_terms]:
        raise UserError(
            f"{where}: no objective has the term {abridged(unused)}. Add it to one, or to "
            "`metrics`."
        )


def _require_each_variable_once(
    where: str, objectives: Sequence[ResolvedObjective], trained_names: Sequence[str]
) -> None:
    counts = collections.Counter(name for objective in objectives for name in objective.variables)
    if untrained := [name for name in trained_names if counts[name] == 0]:
        raise UserError(
            f"{where}: none trains {abridged(untrained, 3)}. Add them to one, or freeze them."
        )
    if shared := [name for name in trained_names if counts[name] > 1]:
        raise UserError(
            f"{where}: several train {abridged(shared, 3)}. Give those an objective of their own, "
            "with all the terms that should train them."
        )
