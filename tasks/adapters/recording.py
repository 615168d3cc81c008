"""Runs another library's step, and records what it hands to its optimizer and its metrics.

The step then changes neither of them. The trainer applies the gradients, and the host feeds the
metrics.
"""

import collections
import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf
import tf_keras

from data_io.base.errors import UserError
from data_io.pipeline import Batch
from tasks import internals
from tasks.adapter import RecordedStep
from tasks.adapters.errors import as_user_error
from tasks.adapters.patching import patched
from tasks.objectives import CurrentStep

Step = Callable[[Batch], Any]  # Calls the library's step, and returns its logs.

MEAN_CLASSES = (keras.metrics.Mean, tf_keras.metrics.Mean)
_MEAN_WRAPPERS = (keras.metrics.MeanMetricWrapper, tf_keras.metrics.MeanMetricWrapper)
_VARIABLE_WRITE = re.compile(r"Assign\w*VariableOp|Resource(Scatter|Apply)")
_this_thread = threading.local()  # Holds `recording`. Each replica is traced in its own thread.


class MetricUpdate(NamedTuple):
    """The arguments of one call of a metric's `update_state`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _WeightedSum(NamedTuple):
    total: tf.Tensor
    weight: tf.Tensor | None  # None for a single number, which needs none and may be NaN.


class Recording:
    """What one trace of a step did.

    Attributes:
        metrics: The metric objects that were watched, by name.
        updates: For each of those that the step updated, its calls of `update_state`.
        gradients: The (gradient, variable) pairs that the optimizer got, if it was called.
        ops_before_update: How many ops the graph had at that call.
        logs: What the step returned.
    """

    def __init__(self, metrics: Mapping[str, Any]) -> None:
        self.metrics = metrics
        self.updates: dict[str, list[MetricUpdate]] = collections.defaultdict(list)
        self.gradients: list[tuple[Any, Any]] | None = None
        self.ops_before_update = 0
        self.logs: dict[str, Any] = {}
        self._placeholders: list[tuple[tf.Tensor, str]] = []

    def note_update(self, metric: Any, update: MetricUpdate) -> None:
        self.updates[self._name_of(metric)].append(update)

    def placeholder_result(self, metric: Any) -> tf.Tensor:
        """Returns a new tensor to stand for a metric's result, to be recognized in the logs."""
        placeholder = tf.constant(0.0)
        self._placeholders.append((placeholder, self._name_of(metric)))
        return placeholder

    def metric_behind(self, value: Any) -> str | None:
        """Returns the name of the metric whose result a logged value stands for, if any."""
        return next((name for tensor, name in self._placeholders if tensor is value), None)

    def _name_of(self, metric: Any) -> str:
        return next(name for name, watched in self.metrics.items() if watched is metric)

    def batch_mean(self, name: str) -> tf.Tensor | None:
        """Returns a metric's value for this batch alone, if it is a mean and has been updated."""
        metric = self.metrics[name]
        updates = self.updates.get(name)
        if updates and isinstance(metric, _MEAN_WRAPPERS):
            sums = [_sum_for_wrapper(metric, *args, **kwargs) for args, kwargs in updates]
        elif updates and type(metric) in MEAN_CLASSES:
            sums = [_weighted_sum(*args, **kwargs) for args, kwargs in updates]
        else:
            return None
        if len(sums) == 1 and sums[0].weight is None:
            return sums[0].total
        total = tf.add_n([term.total for term in sums])
        weight = sum(1.0 if term.weight is None else term.weight for term in sums)
        return tf.math.divide_no_nan(total, weight)

    def logged_scalars(self, step_name: str) -> dict[str, tf.Tensor]:
        """Returns the loss, and the other single numbers in the logs that are no metric's result.

        Raises:
            UserError: If the step gave no loss.
        """
        scalars = {}
        for name, value in self.logs.items():
            if name == "loss":
                value = self._mean_loss(value)
            if _is_scalar(value) and self.metric_behind(value) is None:
                scalars[name] = tf.cast(value, tf.float32)
        if "loss" not in scalars:
            loss = self.batch_mean("loss") if "loss" in self.metrics else None
            if loss is None:
                raise UserError(f"{step_name} must return a dict with its 'loss', as one number.")
            scalars["loss"] = loss
        return scalars

    def _mean_loss(self, logged_loss: Any) -> Any:
        metric_name = self.metric_behind(logged_loss)
        if metric_name is not None:
            return self.batch_mean(metric_name)
        if tf.is_tensor(logged_loss) and logged_loss.shape.rank != 0:
            return tf.reduce_mean(logged_loss)
        return logged_loss


def _is_scalar(value: Any) -> bool:
    if isinstance(value, tf.Tensor):
        return value.shape.rank == 0 and value.dtype != tf.string
    return isinstance(value, int | float)


def _weighted_sum(values: Any, sample_weight: Any = None) -> _WeightedSum:
    """Takes the arguments of `Mean.update_state`, and returns what that would add to its state."""
    values = tf.cast(values, tf.float32)
    if values.shape.rank == 0:
        return _WeightedSum(values, None)
    weights = tf.cast(1.0 if sample_weight is None else sample_weight, tf.float32)
    while weights.shape.rank > values.shape.rank:
        weights = weights[..., 0]
    new_axes = [None] * (values.shape.rank - weights.shape.rank)
    weights = weights[(..., *new_axes)] + tf.zeros_like(values)
    return _WeightedSum(tf.reduce_sum(values * weights), tf.reduce_sum(weights))


def _sum_for_wrapper(
    metric: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> _WeightedSum:
    """Does the same for `MeanMetricWrapper.update_state`, which in Keras 3 applies a mask."""
    mask = internals.keras_mask(y_pred)
    if isinstance(metric, keras.Metric) and mask is not None:
        weights = tf.cast(1.0 if sample_weight is None else sample_weight, tf.float32)
        mask = tf.cast(mask, tf.float32)
        sample_weight = mask * (weights[:, None] if weights.shape.rank == 1 else weights)
    return _weighted_sum(internals.wrapped_metric_values(metric, y_true, y_pred), sample_weight)


class RecordingOptimizer:
    """Stands where a step expects its optimizer, and records the gradients that it is given."""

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
        recording: Recording = _this_thread.recording
        if recording.gradients is not None:
            raise UserError(
                "The step updates its weights twice. Write a task with an objective for each "
                "update: see docs/custom-loop.md."
            )
        recording.gradients = [
            (gradient, variable) for gradient, variable in grads_and_vars if gradient is not None
        ]
        recording.ops_before_update = len(_graph_ops())

    def __getattr__(self, name: str) -> Any:
        raise _UnsupportedAttribute(
            f"The step uses its optimizer's `{name}`, and Lockstep keeps the optimizer to itself. "
            "Leave that out of the step, which may only hand its gradients over."
        )


class _UnsupportedAttribute(UserError, AttributeError):
    """A UserError that `hasattr` takes for a missing attribute."""


def record(step_name: str, step: Step, batch: Batch, metrics: Mapping[str, Any]) -> Recording:
    """Traces a step while its `metrics` only record. Errors refer to it by `step_name`."""
    with contextlib.ExitStack() as stack, as_user_error(step_name):
        for metric in metrics.values():
            update_state = functools.partial(_record_update, metric)
            stack.enter_context(patched(metric, "update_state", update_state))
            stack.enter_context(patched(metric, "result", functools.partial(_fake_result, metric)))
        recording = Recording(metrics)
        _this_thread.recording = recording
        stack.callback(delattr, _this_thread, "recording")
        recording.logs = dict(step(batch) or {})
    return recording


# Replicas share the patched metrics, so these two look up the calling thread's recording.


def _record_update(metric: Any, *args: Any, **kwargs: Any) -> None:
    _this_thread.recording.note_update(metric, MetricUpdate(args, kwargs))


def _fake_result(metric: Any) -> tf.Tensor:
    return _this_thread.recording.placeholder_result(metric)


def record_training_step(
    step_name: str, step: Step, batch: Batch, metrics: Mapping[str, Any]
) -> RecordedStep:
    """Traces a training step, and returns its gradients, its loss and its metrics that are means.

    The step gives one value of each for the whole batch, so every example's row has that value.

    Raises:
        UserError: If the step fails, gives no gradient or no loss, or writes to a variable after
            its optimizer's update.
    """
    recording = record(step_name, step, batch, metrics)
    if not recording.gradients:
        raise UserError(f"{step_name} hands no gradient to its optimizer. Unfreeze a layer.")
    ops_after_update = _graph_ops()[recording.ops_before_update :]
    if any(_VARIABLE_WRITE.match(op.type) for op in ops_after_update):
        raise UserError(
            f"{step_name} changes variables after the optimizer's update, which Lockstep makes "
            "only once the step has ended. Write a task: tasks.MovingAverage can follow other "
            "weights."
        )
    means = {name: recording.batch_mean(name) for name in metrics}
    scalars = {name: mean for name, mean in means.items() if mean is not None}
    scalars |= recording.logged_scalars(step_name)
    rows = {name: tf.fill(batch.tags.shape, scalars[name]) for name in sorted(scalars)}
    return RecordedStep(rows, recording.gradients)


@contextlib.contextmanager
def metrics_disabled(metrics: Mapping[str, Any]) -> Iterator[None]:
    """Keeps metrics from reading or writing their variables during the block, in any thread."""
    with contextlib.ExitStack() as stack:
        for metric in metrics.values():
            stack.enter_context(patched(metric, "update_state", lambda *_, **__: None))
            stack.enter_context(patched(metric, "result", lambda: tf.constant(0.0)))
        yield


def _graph_ops() -> list[tf.Operation]:
    return tf.compat.v1.get_default_graph().get_operations()
