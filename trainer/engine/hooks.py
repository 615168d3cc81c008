"""A user's code in the host's loop.

Hooks run on the chief alone. What they decide goes to every worker, and into the run's `Progress`
with whatever they remember, so that a checkpoint holds all of it.
"""

import collections
import copy
import dataclasses
import functools
import inspect
import json
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from data_io.base.console import say
from data_io.base.errors import RunFailed, UserError, require_choice
from data_io.storage import files
from trainer.cluster.strategy import Cluster
from trainer.engine.optim.updates import AS_SCHEDULED
from trainer.engine.run_log import RunLog
from trainer.engine.state import TrainState
from trainer.metric_values import named_apart, plain
from trainer.store.progress import HOOK_STATE_BYTES, Progress

KINDS = LOOP, EVALUATION, SAVE, END = "loop", "evaluation", "save", "end"
Hook = Callable[["Event"], object]


@dataclasses.dataclass(eq=False)
class Event(Mapping[str, Any]):
    """What a hook is handed. As a mapping, it holds the newest figures."""

    kind: str
    step: int  # How many are done.
    figures: Mapping[str, Any]
    state: dict[str, Any]  # This hook's own, for JSON values. It is saved with the run.
    _run: "Hooks"
    rates: dict[str, list[float]]  # By objective: a factor of the schedule, and a term to add.
    logged: dict[str, Any] = dataclasses.field(default_factory=dict)
    images: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    stops: bool = False

    def __getitem__(self, name: str) -> Any:
        return self.figures[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.figures)

    def __len__(self) -> int:
        return len(self.figures)

    @property
    def model(self) -> Any:
        """A copy, on this machine, with the weights that evaluation would use."""
        return self._run.model()

    def learning_rate(self, objective: str | None = None) -> float:
        """Of the next step."""
        name = self._objectives(objective)[0]
        return self._run.state.updaters[name].rate_on_host(self.step, self.rates[name])

    def set_learning_rate(self, rate: float | None, objective: str | None = None) -> None:
        """It then stays there, in place of the schedule. None goes back to the schedule."""
        for name in self._objectives(objective):
            self.rates[name] = list(AS_SCHEDULED) if rate is None else [0.0, _amount(rate)]

    def scale_learning_rate(self, factor: float, objective: str | None = None) -> None:
        """For the rest of the run. A schedule keeps its shape."""
        for name in self._objectives(objective):
            self.rates[name] = [_amount(factor) * part for part in self.rates[name]]

    def stop(self) -> None:
        """Ends the run at this step, after an evaluation and a save."""
        self.stops = True

    def log(self, name: str, value: float) -> None:
        number = plain(value)
        self.logged[name] = float(number) if isinstance(number, numbers.Real) else number

    def log_image(self, name: str, pixels: Any) -> None:
        """For TensorBoard: [height, width] or [height, width, channels], uint8 or from 0 to 1."""
        values = np.asarray(pixels)
        if values.ndim not in (2, 3) or values.shape[2:] not in ((), (1,), (3,), (4,)):
            raise UserError(f"The image '{name}' has the shape {values.shape}. Log one at a time.")
        is_bytes = values.dtype == np.uint8
        self.images[name] = values if is_bytes else (values.clip(0, 1) * 255).round().astype("B")

    def _objectives(self, name: str | None) -> list[str]:
        if name is not None:
            require_choice("The objective", name, self.rates)
        return list(self.rates) if name is None else [name]


def _amount(value: float) -> float:
    if not 0 <= float(value) < np.inf:
        raise UserError(f"A hook set or scaled the learning rate by {value}. Use 0 or more.")
    return float(value)


@dataclasses.dataclass(frozen=True)
class After:
    """A hook that hears of only one kind of event."""

    kind: str
    hook: Hook

    def __post_init__(self) -> None:
        require_choice("The kind of event", self.kind, KINDS)

    def __call__(self, event: Event) -> None:
        if event.kind == self.kind:
            self.hook(event)


def by_name(hooks: Sequence[Hook]) -> dict[str, Hook]:
    """A hook's state goes by its name, so that others can be added at a resume."""
    if not isinstance(hooks, list | tuple) or not all(map(callable, hooks)):
        raise UserError(f"hooks is {hooks!r}. Use a list of functions that take one event.")
    named, uses = {}, collections.Counter[str]()
    for hook in hooks:
        inner = hook.hook if isinstance(hook, After) else hook
        name = getattr(inner, "__name__", type(inner).__name__)
        if isinstance(inner, type):
            raise UserError(f"The hook {name} is a class. Write {name}(), or @{name}() in gin.")
        # Those of Orbit are written for the figures of an evaluation.
        is_action = any(kind.__module__.startswith("orbit.") for kind in type(hook).__mro__)
        named[f"{name}~{uses[name]}" if uses[name] else name] = (
            After(EVALUATION, hook) if is_action else hook
        )
        uses[name] += 1
    return named


def with_states_matched(progress: Progress, named: Mapping[str, Hook]) -> Progress:
    """Gives each hook the state that it had, though others of its name have come or gone.

    Raises:
        UserError: If several have one name, and nothing tells whose state is whose.
    """
    before, now = progress.hook_signatures, {key: _signature(x) for key, x in named.items()}
    states = dict(progress.hooks)
    for name in {_base_name(key) for key in before.keys() & states.keys()}:
        old = [key for key in before if _base_name(key) == name]
        new = [key for key in now if _base_name(key) == name]
        if not new:  # Its state waits until it comes back.
            continue
        is_unique = len({before[key] for key in old}) == len(old)
        is_unique &= len({now[key] for key in new}) == len(new)
        origins = {key: was for key in new for was in old if before[was] == now[key]}
        if is_unique and len(origins) == min(len(old), len(new)):
            states = {key: state for key, state in states.items() if key not in old}
            states |= {key: progress.hooks[x] for key, x in origins.items() if x in progress.hooks}
        elif len(old) != len(new):
            raise UserError(
                f"The run had {len(old)} hooks called {name} and now has {len(new)}, so it cannot "
                "tell whose saved state is whose. Restore them, and give any new one another name."
            )
    absent = {key: before[key] for key in states.keys() - now.keys() if key in before}
    return dataclasses.replace(progress, hooks=states, hook_signatures=absent | now)


def _base_name(key: str) -> str:
    """Without the `~N` that `by_name` gives a repeated name."""
    return key.partition("~")[0]


def _signature(hook: Hook) -> str:
    """Tells hooks of one name apart, by their code and the plain values that they hold."""
    inner = hook.hook if isinstance(hook, After) else hook
    parts = [getattr(hook, "kind", None)]
    if isinstance(inner, functools.partial):
        parts += [*inner.args, *inner.keywords.values()]
        inner = inner.func
    parts += getattr(getattr(inner, "__self__", inner), "__dict__", {}).values()
    if inspect.isfunction(inner):
        code = inner.__code__
        parts += [inner.__qualname__, code.co_code.hex(), *code.co_names, *code.co_consts]
        parts += [*inspect.getclosurevars(inner).nonlocals.values(), *(inner.__defaults__ or ())]
    return files.digest([str(x) for x in parts if isinstance(x, str | int | float | os.PathLike)])


def require_no_evaluations(named: Mapping[str, Hook]) -> None:
    """Of the hooks of a run that has nothing to evaluate on."""
    if idle := [name for name, hook in named.items() if getattr(hook, "kind", "") == EVALUATION]:
        raise UserError(
            f"The hook {idle[0]} waits for evaluations, and this run has no validation data. Give "
            "it some, or drop the hook."
        )


def about_the_rates(progress: Progress) -> Iterator[str]:
    """What hooks decided before a resume, which still holds."""
    for name, (factor, fixed) in progress.rates.items():
        rate = f"the learning rate of '{name}'" if len(progress.rates) > 1 else "the learning rate"
        if not factor:
            yield (
                f"A hook has set {rate} to {fixed:.3g}. That holds, whatever the settings say, "
                "until a hook calls `set_learning_rate(None)`."
            )
        elif factor != 1:
            yield f"A hook has scaled {rate} by {factor:.3g}, and that holds."


@dataclasses.dataclass(frozen=True)
class Hooks:
    named: Mapping[str, Hook]
    cluster: Cluster
    state: TrainState
    log: RunLog
    total_steps: int
    model: Callable[[], Any]

    def hear_of(self, kind: str) -> bool:
        others = [other for other in KINDS if other != kind]
        return any(getattr(hook, "kind", None) not in others for hook in self.named.values())

    def call(
        self, kind: str, progress: Progress, figures: Mapping[str, Any]
    ) -> tuple[Progress, Exception | None]:
        """The progress with their decisions, and the first failure. A failed hook has no effect."""
        failure = None
        for name, hook in self.named.items() if self.cluster.is_chief else ():
            try:
                progress = self._call_one(name, hook, kind, progress, figures)
            except Exception as error:
                say(f"The hook {name} failed after the {kind} at step {progress.step:,}.")
                failure = failure or error
        if self.cluster.workers > 1:
            progress, failure = self._shared(progress, failure)
        self.state.adjust_rates(progress.rates)
        return progress, failure

    def _call_one(
        self, name: str, hook: Hook, kind: str, progress: Progress, figures: Mapping[str, Any]
    ) -> Progress:
        own, rates = copy.deepcopy(progress.hooks.get(name, {})), self._rates(progress)
        hook(event := Event(kind, progress.step, dict(figures), own, self, dict(rates)))
        states = {**progress.hooks, name: event.state}
        progress = dataclasses.replace(
            progress,
            hooks=_as_stored(name, {key: state for key, state in states.items() if state}),
            rates=progress.rates if event.rates == rates else event.rates,
            stopped_of=self.total_steps if event.stops else progress.stopped_of,
        )
        if event.logged or event.images:
            self.log.hook(progress.step, kind, named_apart(event.logged), event.images)
        return progress

    def _rates(self, progress: Progress) -> dict[str, list[float]]:
        return {name: progress.rates.get(name, list(AS_SCHEDULED)) for name in self.state.updaters}

    def _shared(
        self, progress: Progress, failure: Exception | None
    ) -> tuple[Progress, Exception | None]:
        rates = self._rates(progress)
        bits = np.array(list(rates.values()), np.float64).view(np.int64).ravel().tolist()
        rows = self.cluster.exchange(
            [self.cluster.is_chief, failure is not None, progress.stopped_of or 0, *bits]
        )
        if self.cluster.is_chief:
            return progress, failure
        _, failed, stopped_of, *bits = rows[rows[:, 0].argmax()].tolist()
        pairs = np.array(bits, np.int64).view(np.float64).reshape(-1, 2).tolist()
        rates = dict(zip(rates, pairs, strict=True))
        failure = RunFailed("A hook failed on the chief, which says why.") if failed else None
        return dataclasses.replace(progress, rates=rates, stopped_of=stopped_of or None), failure


def _as_stored(name: str, states: Mapping[str, Any]) -> dict[str, Any]:
    """As they will come back from a checkpoint, so that a resumed hook sees the same."""
    try:
        text = json.dumps(states, default=lambda value: np.asarray(value).astype(float).tolist())
    except (TypeError, ValueError) as error:
        raise UserError(f"The state of the hook {name} is not JSON ({error}).") from error
    if len(text) > HOOK_STATE_BYTES:
        raise UserError(
            f"With {name}, the hooks' state takes {len(text):,} bytes, and a checkpoint holds "
            f"{HOOK_STATE_BYTES:,}. Keep the rest in a file."
        )
    return json.loads(text)
