"""Finding the largest microbatch that fits, and advising when one does not."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import tensorflow as tf

from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.pipeline import Batch, blank_batch
from tasks.base import Task
from trainer.cluster.strategy import Cluster, on_devices
from trainer.engine.gradients import StepOutput, choose_gradient_method
from trainer.model.building import build_model
from trainer.model.network import trace_network
from trainer.settings import Settings, divisors
from trainer.store.record import RunRecord

_SHARE_OF_FREE_MEMORY = 0.7
_LARGEST_GROWTH = 4


def choose_microbatch(
    task: Task, spec: Batch, settings: Settings, cluster: Cluster, earlier: RunRecord | None
) -> int:
    if settings.microbatch_size != "auto":
        return int(settings.microbatch_size or settings.replica_batch(cluster.replicas))
    if earlier and earlier.microbatch["reason"] == grounds(settings, cluster):
        return earlier.microbatch["size"]
    return find_microbatch(task, spec, settings, cluster, settings.precision_on(cluster.device))


def grounds(settings: Settings, cluster: Cluster) -> dict[str, Any]:
    """What 'auto' goes by. While these stay the same, a resume need not ask again."""
    names = ("microbatch_size", "memory_budget", "recompute")
    on = {"on": cluster.description, "precision": settings.precision_on(cluster.device)}
    return on | {name: getattr(settings, name) for name in names}


def find_microbatch(
    task: Task, spec: Batch, settings: Settings, cluster: Cluster, precision: str
) -> int:
    """Tries sizes on a throwaway copy of the model, so that the run's own state is not touched."""
    budget = settings.memory_budget
    if budget is None and cluster.device == "CPU":
        # A CPU does not refuse memory: the kernel kills the process instead.
        budget = int(psutil.virtual_memory().available * _SHARE_OF_FREE_MEMORY / cluster.replicas)
    sizes = divisors(settings.replica_batch(cluster.replicas))
    with step_meter(task, spec, settings, cluster.device, precision, cluster.strategy) as measure:
        peaks = largest_that_fits(sizes, measure, budget)
    size = int(cluster.exchange([max(peaks, default=0)]).min())
    if not size:
        raise UserError(
            f"Not even one example fits in {_megabytes(budget) if budget else 'the device'}. "
            "Raise Settings.memory_budget, use a smaller input or model, or set "
            "Settings.recompute = True or Settings.precision = 'bfloat16'."
        )
    room = f" of {_megabytes(budget)}" if budget else ""
    peak = f", which peaks at {_megabytes(peaks[size])}{room}" if peaks.get(size) else ""
    say(f"MICROBATCH_SIZE 'auto' chose {size}{peak}.")
    return size


def largest_that_fits(
    sizes: list[int], measure: Callable[[int], int | None], budget: int | None
) -> dict[int, int]:
    """The peak bytes of the sizes that were tried and fit. `measure` gives None if it ran out."""
    peaks: dict[int, int] = {}
    while sizes:
        best = max(peaks, default=0)
        if budget and len(peaks) > 1:  # Do not even try what is clearly over the budget.
            slope = (peaks[best] - peaks[min(peaks)]) / (best - min(peaks))
            sizes = [size for size in sizes if peaks[best] + slope * (size - best) <= 1.15 * budget]
            if not sizes:
                break
        size = max((size for size in sizes if size <= best * _LARGEST_GROWTH), default=sizes[0])
        peak = measure(size)
        if peak is not None and (not budget or peak <= budget):
            peaks[size] = peak
            sizes = [larger for larger in sizes if larger > size]
        else:
            sizes = [smaller for smaller in sizes if smaller < size]
    return peaks


@contextlib.contextmanager
def step_meter(
    task: Task,
    spec: Batch,
    settings: Settings,
    device: str,
    precision: str,
    strategy: tf.distribute.Strategy | None = None,
) -> Iterator[Callable[[int], int | None]]:
    """Yields a function from a microbatch size to the peak bytes of a replica's tensors.

    That is 0 where they cannot be measured, as on a pod: there a size fits unless it is refused.
    """
    strategy = strategy or tf.distribute.get_strategy()
    name = strategy.extended.worker_devices[0] if device == "TPU" else f"{device}:0"
    gc.collect()
    try:
        before = tf.config.experimental.get_memory_info(name)["current"]
    except ValueError as error:
        before = None
        if device == "CPU" or settings.memory_budget:
            fix = "set TF_CPU_ALLOCATOR_USE_BFC=true" if device == "CPU" else "drop memory_budget"
            raise UserError(
                "TensorFlow cannot measure this device's memory. Give MICROBATCH_SIZE a number, "
                f"or {fix}."
            ) from error
    with tf.device(name):
        built = build_model(
            task,
            spec,
            tf.distribute.get_strategy(),
            precision=precision,
            recomputes=settings.recompute,
        )
        model = trace_network(task, built, spec, tf.distribute.get_strategy())
        # Stand-ins for the accumulators, two optimizer slots and the averages.
        copies = 3 + bool(settings.optimization.ema_decay)
        ballast = [tf.ones_like(w) for w in model.trainable.values() for _ in range(copies)]
    method = choose_gradient_method(task, model, settings.global_batch_size)
    step = tf.function(
        lambda batch: method.compute_gradients(model.objectives, batch),
        jit_compile=settings.xla or device == "TPU",
    )

    def on_first_device(batch: Batch) -> StepOutput:
        with tf.device(name):
            return step(batch)

    run = on_devices(strategy, on_first_device)

    def measure(size: int) -> int | None:
        if before is not None:
            tf.config.experimental.reset_memory_stats(name)
        try:
            float(run(blank_batch(spec, size)).metrics["loss"])  # type: ignore[arg-type]
        except tf.errors.ResourceExhaustedError:
            return None
        if before is None:
            return 0
        return int(tf.config.experimental.get_memory_info(name)["peak"] - before)

    yield measure
    ballast.clear()


@contextlib.contextmanager
def advising(microbatch: int) -> Iterator[None]:
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise UserError(
            f"Out of memory with microbatches of {microbatch}. Set MICROBATCH_SIZE = 'auto' or a "
            "smaller number: the global batch stays the same. Settings.recompute = True and "
            "Settings.precision = 'bfloat16' save more."
        ) from error


def _megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"
