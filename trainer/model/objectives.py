"""A task's objectives, by the names of a network's variables. Each variable is in exactly one."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from data_io.base.errors import UserError, abridged, suggest
from data_io.base.optional import with_defaults
from tasks.base import Task
from tasks.objectives import MovingAverage, Objective
from tasks.protocols import (
    CustomLosses,
)
from trainer.model import variables


@dataclasses.dataclass(frozen=True)
class Aim:
    """An `Objective`, with names for its variables. That of a task with only one has no name."""

    name: str
    terms: Sequence[str]
    variables: Sequence[str]
    every: int = 1

    def figure(self, name: str) -> str:
        return f"{name}/{self.name}" if self.name else name


@dataclasses.dataclass(frozen=True)
class Follower:
    """One variable of a `MovingAverage`."""

    variable: str
    of: str
    decay: float | Callable[[tf.Tensor], tf.Tensor]


def resolve(
    task: Task,
    model: Any,
    terms: Sequence[str],
    named: Mapping[str, tf.Variable],
    trainable: Sequence[str],
) -> tuple[list[Aim], list[Follower]]:
    """`named` has all variables, in the order in which they were made."""
    where, given = (
        f"{type(task).__name__}.objectives",
        with_defaults(task, CustomLosses).objectives(model),
    )
    kinds = (Objective, MovingAverage)
    if not isinstance(given, Mapping) or not all(isinstance(x, kinds) for x in given.values()):
        raise UserError(f"{where} must return a dict of named Objectives and MovingAverages.")
    averages = (one for one in given.values() if isinstance(one, MovingAverage))
    followers = [follower for one in averages for follower in _paired(where, one, named)]
    following = {follower.variable for follower in followers}
    learned = [name for name in trainable if name not in following]
    aims = []
    for name, one in given.items():
        if isinstance(one, Objective):
            own = set(_names(where, one.variables, named))
            aims.append(Aim(name, one.terms, [x for x in learned if x in own], one.every))
    if not aims:
        return [Aim("", terms, learned)], followers
    _require_complete(where, aims, terms, learned)
    return aims, followers


def _names(where: str, holders: Any, named: Mapping[str, tf.Variable]) -> list[str]:
    held: list[Any] = []
    for one in tf.nest.flatten(holders):
        is_variable = variables.is_variable(one)
        if not is_variable and not hasattr(one, "weights"):
            raise UserError(f"{where} has {one!r} for variables. Give layers, models or variables.")
        held += [one] if is_variable else one.weights
    wanted = set(map(variables.identity, held))
    return [name for name, x in named.items() if variables.identity(x) in wanted]


def _paired(where: str, average: MovingAverage, named: Mapping[str, tf.Variable]) -> list[Follower]:
    own, others = (_names(where, x, named) for x in (average.variables, average.of))
    shapes = [[tuple(named[name].shape) for name in names] for names in (own, others)]
    if not own or shapes[0] != shapes[1]:
        raise UserError(
            f"{where} has a MovingAverage of the shapes [{abridged(shapes[0], 4)}], which is to "
            f"follow [{abridged(shapes[1], 4)}]. Build both alike, and call both in the model."
        )
    pairs = zip(own, others, strict=True)
    return [Follower(x, of, average.decay) for x, of in pairs if x != of]


def _require_complete(
    where: str, aims: Sequence[Aim], terms: Sequence[str], learned: Sequence[str]
) -> None:
    for aim in aims:
        for term in set(aim.terms) - set(terms):
            raise UserError(f"{where}: `losses` gives no term '{term}'. {suggest(term, terms)}")
        if not (aim.terms and aim.variables):
            raise UserError(f"{where}: '{aim.name}' needs a term and a trainable variable.")
    if idle := [term for term in terms if not any(term in aim.terms for aim in aims)]:
        raise UserError(
            f"{where}: no objective has the term {abridged(idle)}. Add it to one, or to `metrics`."
        )
    uses = collections.Counter(name for aim in aims for name in aim.variables)
    if left := [name for name in learned if not uses[name]]:
        raise UserError(
            f"{where}: none trains {abridged(left, 3)}. Add them to one, or freeze them."
        )
    if shared := [name for name in learned if uses[name] > 1]:
        raise UserError(
            f"{where}: several train {abridged(shared, 3)}. Give those an objective of their own, "
            "with all the terms that should train them."
        )
