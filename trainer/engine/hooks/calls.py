"""Users' code in the host's loop.

Hooks run on the chief alone. What they decide goes to every worker. It also goes into the run's
`Progress`, with whatever they remember, so that a checkpoint holds all of it.
"""

import collections
import contextlib
import copy
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from data_io.base.console import say
from data_io.base.errors import RunFailed, UserError
from trainer.cluster.coordination import Cluster
from trainer.engine.hooks.events import (
    EVALUATION,
    FAILURE,
    KINDS,
    START,
    After,
    Event,
    Hook,
    HookedRun,
    listens_to,
)
from trainer.engine.optim.updates import RateAdjustment
from trainer.metric_values import prefix_reserved_names
from trainer.store.progress import HOOK_STATE_BYTES, Progress


def name_hooks(hooks: Sequence[Hook]) -> dict[str, Hook]:
    """Names each hook. Its saved state goes by that name, so others can be added at a resume.

    Raises:
        UserError: If `hooks` is not a list of functions or callable objects.
    """
    if not isinstance(hooks, list | tuple) or not all(map(callable, hooks)):
        raise UserError(f"hooks is {hooks!r}. Use a list of functions that take one event.")
    named = {}
    repeats: collections.Counter[str] = collections.Counter()
    for hook in hooks:
        inner = hook.hook if isinstance(hook, After) else hook
        name = getattr(inner, "__name__", type(inner).__name__)
        if isinstance(inner, type):
            raise UserError(f"The hook {name} is a class. Write {name}(), or @{name}() in gin.")
        # Orbit's actions are written for the metrics of an evaluation.
        if any(base.__module__.startswith("orbit.") for base in type(hook).__mro__):
            hook = After(EVALUATION, hook)
        unique_name = f"{name}~{repeats[name]}" if repeats[name] else name
        named[unique_name] = hook
        repeats[name] += 1
    return named


def refuse_evaluation_hooks(hooks: Mapping[str, Hook]) -> None:
    """Raises UserError if a hook waits for evaluations. Call it if there will be none."""
    for name, hook in hooks.items():
        if [kind for kind in KINDS if listens_to(hook, kind)] == [EVALUATION]:
            raise UserError(
                f"The hook {name} waits for evaluations, and this run has no validation data. Give "
                "it some, or drop the hook."
            )


def describe_rate_adjustments(progress: Progress) -> Iterator[str]:
    """Sentences about what hooks did to the learning rates before a resume, which still holds."""
    for name, (factor, offset) in progress.rates.items():
        rate = f"the learning rate of '{name}'" if len(progress.rates) > 1 else "the learning rate"
        if factor == 0:
            yield (
                f"A hook has set {rate} to {offset:.3g}. That holds, whatever the settings say, "
                "until a hook calls `set_learning_rate(None)`."
            )
        elif factor != 1:
            yield f"A hook has scaled {rate} by {factor:.3g}, and that holds."


@dataclasses.dataclass(frozen=True)
class HookRunner:
    """Calls a run's hooks on the chief, and tells the other workers what they decided."""

    by_name: Mapping[str, Hook]
    cluster: Cluster
    run: HookedRun

    def any_listens_to(self, kind: str) -> bool:
        """Whether any hook may act on this kind of event."""
        return any(listens_to(hook, kind) for hook in self.by_name.values())

    def notify(self, kind: str, progress: Progress, error: Exception | None = None) -> None:
        """Tells the chief's hooks of a start or a failure. It needs no other worker.

        Raises:
            UserError: If a hook decides anything, since a run must not depend on its restarts.
        """
        for name, hook in self.by_name.items():
            if not (self.cluster.is_chief and listens_to(hook, kind)):
                continue
            if self._call_one(name, kind, progress, {}, error) != progress:
                raise UserError(
                    f"The hook {name} changed its state or the run at the {kind}, which would make "
                    "the run depend on its restarts. Do that at another event."
                )

    @contextlib.contextmanager
    def reporting_failure(self, get_progress: Callable[[], Progress]) -> Iterator[None]:
        """If the block fails, tells the hooks that have asked to be told."""
        try:
            yield
        except Exception as error:
            try:
                self.notify(FAILURE, get_progress(), error)
            except Exception as hook_error:  # It must not hide the run's own.
                say(f"A hook failed too, when it was told of the failure: {hook_error!r}")
            raise

    def call(
        self, kind: str, progress: Progress, metrics: Mapping[str, Any]
    ) -> tuple[Progress, Exception | None]:
        """Returns the progress with the hooks' decisions, and the first failure of any.

        A hook that fails has no effect. Every worker must call this at the same point.
        """
        failure = None
        with self._with_averaged_weights(kind):
            for name in self.by_name if self.cluster.is_chief else ():
                try:
                    progress = self._call_one(name, kind, progress, metrics)
                except Exception as error:
                    say(f"The hook {name} failed after the {kind} at step {progress.step:,}.")
                    failure = failure or error
            if self.cluster.workers > 1:
                progress, failure = self._broadcast_decisions(progress, failure)
        self.run.state.adjust_rates(progress.rates)
        return progress, failure

    def _with_averaged_weights(self, kind: str) -> contextlib.AbstractContextManager[None]:
        """A hook may ask for the model, and the chief alone could not gather sharded averages."""
        has_averages = bool(self.run.state.averages.variables)
        if has_averages and self.cluster.exchange([self.any_listens_to(kind)]).any():
            return self.run.state.averaged()
        return contextlib.nullcontext()

    def _call_one(
        self,
        name: str,
        kind: str,
        progress: Progress,
        metrics: Mapping[str, Any],
        error: Exception | None = None,
    ) -> Progress:
        rates_before = self._rates(progress)
        hook_state = copy.deepcopy(progress.hooks.get(name, {}))
        event = Event(
            kind,
            progress.step,
            dict(metrics),
            hook_state,
            error,
            self.run,
            progress.best_step,
            dict(rates_before),
        )
        self.by_name[name](event)

        states = _as_stored(name, {**progress.hooks, name: event.state})
        progress = dataclasses.replace(progress, hooks=states)
        if event.rates != rates_before:
            rates = {objective: list(rate) for objective, rate in event.rates.items()}
            progress = dataclasses.replace(progress, rates=rates)
            if kind not in (START, FAILURE):  # `replay` calls no hook, and follows these lines.
                self.run.log.rates(progress.step, kind, rates)
        if event.stops:
            progress = dataclasses.replace(progress, stopped_at_length=self.run.record.total_steps)
        if event.logged or event.images:
            self.run.log.hook(
                progress.step, kind, prefix_reserved_names(event.logged), event.images
            )
        return progress

    def _rates(self, progress: Progress) -> dict[str, RateAdjustment]:
        return {
            name: RateAdjustment(*progress.rates.get(name, ())) for name in self.run.state.updaters
        }

    def _broadcast_decisions(
        self, progress: Progress, failure: Exception | None
    ) -> tuple[Progress, Exception | None]:
        rates = self._rates(progress)
        # Workers exchange only int64, so the rates travel as their bits.
        rate_bits = np.array(list(rates.values()), np.float64).view(np.int64).ravel().tolist()
        rows = self.cluster.exchange(
            [
                self.cluster.is_chief,
                failure is not None,
                progress.stopped_at_length or 0,
                *rate_bits,
            ],
            has_deadline=False,  # A hook may take any time.
        )
        if self.cluster.is_chief:
            return progress, failure

        chiefs_row = rows[rows[:, 0].argmax()]
        _, has_failed, stopped_of, *rate_bits = chiefs_row.tolist()
        chiefs_rates = np.array(rate_bits, np.int64).view(np.float64).reshape(-1, 2).tolist()
        progress = dataclasses.replace(
            progress,
            rates=dict(zip(rates, chiefs_rates, strict=True)),
            stopped_at_length=stopped_of or None,
        )
        if has_failed:
            return progress, RunFailed("A hook failed on the chief, which says why.")
        return progress, None


def _as_stored(changed_by: str, states: Mapping[str, Any]) -> dict[str, Any]:
    """The states as a checkpoint will give them back, so that a resumed hook sees the same."""
    non_empty = {name: state for name, state in states.items() if state}
    try:
        text = json.dumps(non_empty, default=lambda value: np.asarray(value).astype(float).tolist())
    except (TypeError, ValueError) as error:
        raise UserError(f"The state of the hook {changed_by} is not JSON ({error}).") from error
    if len(text) > HOOK_STATE_BYTES:
        raise UserError(
            f"With {changed_by}, the hooks' state takes {len(text):,} bytes, and a checkpoint "
            f"holds {HOOK_STATE_BYTES:,}. Keep the rest in a file."
        )
    return json.loads(text)
