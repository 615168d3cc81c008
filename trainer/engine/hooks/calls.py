"""Users' code in the host's loop.

Hooks run on the chief alone. What they decide goes to every worker. It also goes into the run's
`Progress`, with whatever they remember, so that a checkpoint holds all of it.
"""

import collections
import contextlib
import copy
import dataclasses
import json
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from data_io.base.console import say
from data_io.base.errors import RunFailed, UserError, require_choice
from trainer.cluster.coordination import Cluster
from trainer.engine.optim.updates import RateAdjustment
from trainer.engine.run_log import RunLog
from trainer.engine.state import TrainState
from trainer.metric_values import prefix_reserved_names, to_strict_json
from trainer.store.progress import HOOK_STATE_BYTES, Progress

LOOP = "loop"
EVALUATION = "evaluation"
SAVE = "save"
END = "end"
KINDS = (LOOP, EVALUATION, SAVE, END)
Hook = Callable[["Event"], object]


@dataclasses.dataclass(eq=False)
class Event(Mapping[str, Any]):
    """What a hook is called with. As a mapping, it holds the newest metrics: `event["loss"]`.

    Attributes:
        kind: What has just happened: 'loop', 'evaluation', 'save' or 'end'.
        step: How many training steps are done.
        figures: The newest metrics, as a dict.
        state: This hook's own dict, for JSON values. It is saved with the run.
    """

    kind: str
    step: int
    figures: Mapping[str, Any]
    state: dict[str, Any]
    _runner: "HookRunner"
    # What the hook has decided so far. `HookRunner` reads it once the hook returns.
    rates: dict[str, RateAdjustment]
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
        """A copy of the Keras model on this machine, with the weights that evaluation would use."""
        return self._runner.get_model()

    def learning_rate(self, objective: str | None = None) -> float:
        """Returns the learning rate of the next step.

        Args:
            objective: The name of one of the task's objectives. By default, the first.

        Raises:
            UserError: If the task has no such objective.
        """
        name = self._objective_names(objective)[0]
        return self._runner.state.updaters[name].rate_on_host(self.step, self.rates[name])

    def set_learning_rate(self, rate: float | None, objective: str | None = None) -> None:
        """Fixes the learning rate from the next step on, in place of the schedule.

        Args:
            rate: The new rate. None goes back to the schedule.
            objective: The name of one of the task's objectives. By default, all of them.

        Raises:
            UserError: If the rate is negative or not finite, or there is no such objective.
        """
        for name in self._objective_names(objective):
            if rate is None:
                self.rates[name] = RateAdjustment()
            else:
                self.rates[name] = RateAdjustment(factor=0.0, offset=_non_negative(rate))

    def scale_learning_rate(self, factor: float, objective: str | None = None) -> None:
        """Multiplies the learning rate for the rest of the run. A schedule keeps its shape.

        Args:
            factor: What to multiply by.
            objective: The name of one of the task's objectives. By default, all of them.

        Raises:
            UserError: If the factor is negative or not finite, or there is no such objective.
        """
        factor = _non_negative(factor)
        for name in self._objective_names(objective):
            before = self.rates[name]
            self.rates[name] = RateAdjustment(factor * before.factor, factor * before.offset)

    def stop(self) -> None:
        """Ends the run at this step, after an evaluation and a save."""
        self.stops = True

    def log(self, name: str, value: float) -> None:
        """Adds a number to metrics.jsonl and to TensorBoard, at this step."""
        number = to_strict_json(value)
        self.logged[name] = float(number) if isinstance(number, numbers.Real) else number

    def log_image(self, name: str, pixels: Any) -> None:
        """Adds an image to TensorBoard, at this step.

        Args:
            name: Its title.
            pixels: [height, width] or [height, width, channels], as uint8 or floats from 0 to 1.

        Raises:
            UserError: If `pixels` is not a single image.
        """
        image = np.asarray(pixels)
        if image.ndim not in (2, 3) or image.shape[2:] not in ((), (1,), (3,), (4,)):
            raise UserError(f"The image '{name}' has the shape {image.shape}. Log one at a time.")
        if image.dtype != np.uint8:
            image = (image.clip(0, 1) * 255).round().astype(np.uint8)
        self.images[name] = image

    def _objective_names(self, objective: str | None) -> list[str]:
        if objective is None:
            return list(self.rates)
        require_choice("The objective", objective, self.rates)
        return [objective]


def _non_negative(value: float) -> float:
    if not 0 <= float(value) < np.inf:
        raise UserError(f"A hook set or scaled the learning rate by {value}. Use 0 or more.")
    return float(value)


@dataclasses.dataclass(frozen=True)
class After:
    """Wraps a hook, so that it is called for only one kind of event.

    Args:
        kind: 'loop', 'evaluation', 'save' or 'end'.
        hook: A function that takes an `Event`.

    Raises:
        UserError: If there is no such kind.
    """

    kind: str
    hook: Hook

    def __post_init__(self) -> None:
        require_choice("The kind of event", self.kind, KINDS)

    def __call__(self, event: Event) -> None:
        if event.kind == self.kind:
            self.hook(event)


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
        if getattr(hook, "kind", None) == EVALUATION:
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
    state: TrainState
    log: RunLog
    total_steps: int
    get_model: Callable[[], Any]

    def any_listens_to(self, kind: str) -> bool:
        """Whether any hook may act on this kind of event."""
        other_kinds = [other for other in KINDS if other != kind]
        return any(getattr(hook, "kind", None) not in other_kinds for hook in self.by_name.values())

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
        self.state.adjust_rates(progress.rates)
        return progress, failure

    def _with_averaged_weights(self, kind: str) -> contextlib.AbstractContextManager[None]:
        """A hook may ask for the model, and the chief alone could not gather sharded averages."""
        has_averages = bool(self.state.averages.variables)
        if has_averages and self.cluster.exchange([self.any_listens_to(kind)]).any():
            return self.state.averaged()
        return contextlib.nullcontext()

    def _call_one(
        self, name: str, kind: str, progress: Progress, metrics: Mapping[str, Any]
    ) -> Progress:
        rates_before = self._rates(progress)
        hook_state = copy.deepcopy(progress.hooks.get(name, {}))
        event = Event(kind, progress.step, dict(metrics), hook_state, self, dict(rates_before))
        self.by_name[name](event)

        states = _as_stored(name, {**progress.hooks, name: event.state})
        progress = dataclasses.replace(progress, hooks=states)
        if event.rates != rates_before:
            rates = {objective: list(rate) for objective, rate in event.rates.items()}
            progress = dataclasses.replace(progress, rates=rates)
        if event.stops:
            progress = dataclasses.replace(progress, stopped_at_length=self.total_steps)
        if event.logged or event.images:
            self.log.hook(progress.step, kind, prefix_reserved_names(event.logged), event.images)
        return progress

    def _rates(self, progress: Progress) -> dict[str, RateAdjustment]:
        return {name: RateAdjustment(*progress.rates.get(name, ())) for name in self.state.updaters}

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
