"""What a hook is called with, and for which kinds of event."""

import copy
import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from data_io.base.errors import UserError, require_choice
from trainer.engine.optim.updates import RateAdjustment
from trainer.engine.run_log import RunLog
from trainer.engine.state import TrainState
from trainer.metric_values import to_strict_json
from trainer.store.checkpoints import Checkpoints
from trainer.store.record import RunRecord

START = "start"
LOOP = "loop"
EVALUATION = "evaluation"
SAVE = "save"
END = "end"
FAILURE = "failure"
KINDS = (START, LOOP, EVALUATION, SAVE, END, FAILURE)
Hook = Callable[["Event"], object]


@dataclasses.dataclass(frozen=True)
class HookedRun:
    """What all the events of one start share."""

    model_dir: str
    record: RunRecord
    state: TrainState
    log: RunLog
    get_model: Callable[[], Any]


@dataclasses.dataclass(eq=False)
class Event(Mapping[str, Any]):
    """What a hook is called with. As a mapping, it holds the newest metrics: `event["loss"]`.

    Attributes:
        kind: What has just happened: 'loop', 'evaluation', 'save' or 'end'. A hook that asks for
            them with `After` also gets 'start' and 'failure'.
        step: How many training steps are done.
        figures: The newest metrics, as a dict.
        state: This hook's own dict, for JSON values. It is saved with the run.
        error: At a 'failure', the exception that ends the run.
    """

    kind: str
    step: int
    figures: Mapping[str, Any]
    state: dict[str, Any]
    error: Exception | None
    _run: HookedRun
    _best_step: int | None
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
    def model_dir(self) -> str:
        """The run's folder."""
        return self._run.model_dir

    @property
    def run_id(self) -> str:
        """A random name for the run, which stays the same when it is stopped or killed."""
        return self._run.record.id

    @property
    def config(self) -> dict[str, Any]:
        """The settings of the run and of its task, as JSON values under dotted names."""
        return self._run.record.flat_settings()

    @property
    def lines(self) -> list[dict[str, Any]]:
        """The lines that metrics.jsonl has got for this step so far, each with its `split`."""
        return copy.deepcopy([x for x in self._run.log.newest_lines if x["step"] == self.step])

    @property
    def checkpoint(self) -> str | None:
        """The path of the newest checkpoint, if there is any. At the 'end', that of the best."""
        store = Checkpoints(self.model_dir)
        step = self._best_step if self.kind == END else None
        step = step or max(store.steps(), default=None)
        return None if step is None else store.path(step)

    @property
    def model(self) -> Any:
        """A copy of the Keras model on this machine, with the weights that evaluation would use."""
        return self._run.get_model()

    def learning_rate(self, objective: str | None = None) -> float:
        """Returns the learning rate of the next step.

        Args:
            objective: The name of one of the task's objectives. By default, the first.

        Raises:
            UserError: If the task has no such objective.
        """
        name = self._objective_names(objective)[0]
        return self._run.state.updaters[name].rate_on_host(self.step, self.rates[name])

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
    """Wraps a hook, so that it is called for only some kinds of event.

    Args:
        kind: 'start', 'loop', 'evaluation', 'save', 'end' or 'failure', or a list of those.
        hook: A function that takes an `Event`.

    Raises:
        UserError: If there is no such kind.
    """

    kind: str | Sequence[str]
    hook: Hook

    def __post_init__(self) -> None:
        for kind in declared_kinds(self):
            require_choice("The kind of event", kind, KINDS)

    def __call__(self, event: Event) -> None:
        if listens_to(self, event.kind):
            self.hook(event)


def declared_kinds(hook: Hook) -> list[Any]:
    """Returns a hook's attribute `kind` as a list. It may be missing, or mean something else."""
    kind = getattr(hook, "kind", None)
    return list(kind) if isinstance(kind, list | tuple) else [kind]


def listens_to(hook: Hook, kind: str) -> bool:
    """Whether a hook may act on this kind of event. It can say so by an attribute `kind`."""
    wanted = declared_kinds(hook)
    if not wanted or any(each in KINDS for each in wanted):
        return kind in wanted
    return kind not in (START, FAILURE)  # These have no figures, which most hooks expect.
