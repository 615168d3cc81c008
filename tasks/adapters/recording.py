"""Running another library's step, and noting what it hands to its optimizer and its metrics.

The step then changes neither. The trainer applies the gradients, and the host feeds the metrics.
"""

import collections
import contextlib
import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf
import tf_keras

from data_io.base.errors import RunFailed, UserError
from data_io.base.internals import with_autograph
from tasks import internals
from tasks.objectives import CurrentStep

MEANS = (keras.metrics.Mean, tf_keras.metrics.Mean)
_WRAPPERS = (keras.metrics.MeanMetricWrapper, tf_keras.metrics.MeanMetricWrapper)
_WRITES = re.compile(r"Assign\w*VariableOp|Resource(Scatter|Apply)")
_current = threading.local()  # Each replica is traced in a thread of its own.
_ABSENT = object()
_stand_ins: dict[tuple[int, str], list[Any]] = {}  # The original, and how many steps are using it.


class Update(NamedTuple):
    """One call of a metric's `update_state`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclasses.dataclass
class Recording:
    metrics: Mapping[str, Any]
    updates: dict[str, list[Update]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(list)
    )
    gradients: list[tuple[Any, Any]] | None = None
    logs: dict[str, Any] = dataclasses.field(default_factory=dict)  # What the step returned.
    results: dict[int, tuple[str, tf.Tensor]] = dataclasses.field(default_factory=dict)
    ops_before_update: int = 0

    def mean(self, name: str) -> tf.Tensor | None:
        """Of this batch alone, if that metric is a mean and has been updated."""
        metric, updates = self.metrics[name], self.updates.get(name)
        if updates and isinstance(metric, _WRAPPERS):
            sums = [_sums_of_pairs(metric, *args, **kwargs) for args, kwargs in updates]
        elif updates and type(metric) in MEANS:
            sums = [_sums(*args, **kwargs) for args, kwargs in updates]
        else:
            return None
        totals, weights = zip(*sums, strict=True)
        return (
            totals[0]
            if weights == (None,)
            else tf.math.divide_no_nan(
                tf.add_n(totals), sum(1.0 if weight is None else weight for weight in weights)
            )
        )

    def figures(self) -> dict[str, tf.Tensor]:
        """The single numbers that the step returned, other than its metrics' results."""
        found: dict[str, tf.Tensor] = {}
        for name, value in self.logs.items():
            if name == "loss" and id(value) in self.results:
                value = self.mean(self.results[id(value)][0])
            elif name == "loss" and tf.is_tensor(value) and value.shape.rank != 0:
                value = tf.reduce_mean(value)
            if isinstance(value, int | float) or _is_one_number(value):
                found |= {} if id(value) in self.results else {name: tf.cast(value, tf.float32)}
        if (
            "loss" not in found
            and "loss" in self.metrics
            and (loss := self.mean("loss")) is not None
        ):
            found["loss"] = loss
        return found


def _is_one_number(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.shape.rank == 0 and value.dtype != tf.string


def _sums(values: Any, sample_weight: Any = None) -> tuple[tf.Tensor, tf.Tensor | None]:
    """A total and its weight. A single number needs no weight, and may be NaN."""
    values = tf.cast(values, tf.float32)
    if values.shape.rank == 0:
        return values, None
    weights = tf.cast(1.0 if sample_weight is None else sample_weight, tf.float32)
    while weights.shape.rank > values.shape.rank:
        weights = weights[..., 0]
    more_axes = [None] * (values.shape.rank - weights.shape.rank)
    weights = weights[(..., *more_axes)] + tf.zeros_like(values)
    return tf.reduce_sum(values * weights), tf.reduce_sum(weights)


def _sums_of_pairs(
    metric: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> tuple[tf.Tensor, tf.Tensor | None]:
    if isinstance(metric, keras.Metric) and (mask := internals.mask_of(y_pred)) is not None:
        given = tf.cast(1.0 if sample_weight is None else sample_weight, tf.float32)
        sample_weight = tf.cast(mask, tf.float32) * (
            given[:, None] if given.shape.rank == 1 else given
        )
    return _sums(internals.values_of(metric, y_true, y_pred), sample_weight)


class Recorder:
    """Stands where a step expects its optimizer."""

    _step = CurrentStep()

    @property
    def iterations(self) -> tf.Tensor:
        return tf.cast(self._step, tf.int64)

    # The trainer scales the loss itself, so a LossScaleOptimizer's three methods change nothing.
    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        return loss

    def get_scaled_loss(self, loss: tf.Tensor) -> tf.Tensor:
        return loss

    def get_unscaled_gradients(self, grads: Any) -> Any:
        return grads

    def minimize(self, loss: tf.Tensor, var_list: Any, tape: tf.GradientTape) -> None:
        self.apply(tape.gradient(loss, var_list), var_list)

    def apply(self, grads: Any, trainable_variables: Any) -> None:
        self.apply_gradients(zip(grads, trainable_variables, strict=True))

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]], **_: Any) -> None:
        recording: Recording = _current.recording
        if recording.gradients is not None:
            raise UserError(
                "The step updates its weights twice. Write a task with an objective for each "
                "update: see docs/custom-loop.md."
            )
        recording.gradients = [pair for pair in grads_and_vars if pair[0] is not None]
        recording.ops_before_update = len(tf.compat.v1.get_default_graph().get_operations())

    def __getattr__(self, name: str) -> Any:
        raise _NotOffered(
            f"The step uses its optimizer's `{name}`, and Lockstep keeps the optimizer to itself. "
            "Leave that out of the step, which may only hand its gradients over."
        )


class _NotOffered(UserError, AttributeError):
    """So that `hasattr` can pass over it."""


def record(what: str, step: Callable[[], Any], metrics: Mapping[str, Any]) -> Recording:
    """Traces `step`, which messages call `what`."""
    with contextlib.ExitStack() as stack, explaining(what):
        for metric in metrics.values():
            for method in (_update_state, _result):
                bound = functools.partial(method, metric)
                stack.enter_context(standing_in(metric, method.__name__[1:], bound))
        recording = _current.recording = Recording(metrics)
        stack.callback(delattr, _current, "recording")
        recording.logs = dict(step() or {})
    return recording


@contextlib.contextmanager
def resting(metrics: Mapping[str, Any]) -> Iterator[None]:
    """Meanwhile, these metrics neither read nor write their variables, in any thread."""
    with contextlib.ExitStack() as stack:
        for metric in metrics.values():
            stack.enter_context(standing_in(metric, "update_state", lambda *_, **__: None))
            stack.enter_context(standing_in(metric, "result", lambda: tf.constant(0.0)))
        yield


def of_training(what: str, step: Callable[[], Any], metrics: Mapping[str, Any]) -> Recording:
    recording = record(what, step, metrics)
    if not recording.gradients:
        raise UserError(f"{what} hands no gradient to its optimizer. Unfreeze a layer.")
    later = tf.compat.v1.get_default_graph().get_operations()[recording.ops_before_update :]
    if any(_WRITES.match(op.type) for op in later):
        raise UserError(
            f"{what} changes variables after the optimizer's update, which Lockstep makes only "
            "once the step has ended. Write a task: tasks.MovingAverage can follow other weights."
        )
    return recording


def _name_of(metric: Any) -> str:
    return next(name for name, one in _current.recording.metrics.items() if one is metric)


def _update_state(metric: Any, *args: Any, **kwargs: Any) -> None:
    _current.recording.updates[_name_of(metric)].append(Update(args, kwargs))


def _result(metric: Any) -> tf.Tensor:
    """A placeholder, by which the metric is known among what the step returns."""
    result = tf.constant(0.0)
    _current.recording.results[id(result)] = _name_of(metric), result
    return result


@contextlib.contextmanager
def noting_losses(model: Any) -> Iterator[list[tf.Tensor]]:
    """Gives what each call of the model's `compute_loss` returns meanwhile."""

    def compute_loss(*args: Any, **kwargs: Any) -> tf.Tensor:
        loss = with_autograph(type(model).compute_loss)(model, *args, **kwargs)
        _current.losses.append(loss)
        return loss

    _current.losses = []
    try:
        with standing_in(model, "compute_loss", compute_loss):
            yield _current.losses
    finally:
        del _current.losses


@contextlib.contextmanager
def standing_in(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """For an attribute of one object. Replicas enter and leave this in no nested order."""
    entry = _stand_ins.setdefault((id(owner), name), [vars(owner).get(name, _ABSENT), 0])
    vars(owner)[name] = replacement
    entry[1] += 1
    try:
        yield
    finally:
        entry[1] -= 1
        if not entry[1]:
            vars(owner)[name] = original = _stand_ins.pop((id(owner), name))[0]
            if original is _ABSENT:
                del vars(owner)[name]


@contextlib.contextmanager
def explaining(what: str) -> Iterator[None]:
    """An error in another library's code comes of its settings, or of data that does not fit."""
    try:
        yield
    except (UserError, RunFailed, tf.errors.ResourceExhaustedError):
        raise
    except Exception as error:
        text = re.sub(r"\x1b\[\d+m", "", getattr(error, "message", None) or str(error))
        # AutoGraph puts the stack before the cause, and Keras the layer's arguments after it.
        text = re.split(r"\n\s*(?:Call arguments|Arguments) received", text)[0]
        stack, _, cause = text.rpartition("\n\n    ") if "in user code" in text else ("", "", text)
        layer = "".join(re.findall(r"calling layer (\S+)", stack)[-1:])
        cause = " ".join((cause if stack else f"{type(error).__name__}: {cause}").split())
        raise UserError(
            f"{what} failed{f' in the layer {layer}' * bool(layer)}. {cause[:600]}"
        ) from error
