"""Finding the largest microbatch that fits, and advising when one does not."""

import contextlib
import dataclasses
import gc
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import psutil
import tensorflow as tf

from data_io.base.console import say, silenced
from data_io.base.errors import UserError
from data_io.pipeline import Batch
from trainer.cluster.coordination import Cluster
from trainer.cluster.placement import on_devices
from trainer.engine import xla
from trainer.engine.gradients import choose_gradient_method
from trainer.engine.input.feeding import on_one_host
from trainer.engine.input.task_input import TaskInput
from trainer.engine.summation import Summands
from trainer.jobs.setup.virtual_batches import MicrobatchPlanner
from trainer.model.building import build_model
from trainer.model.network import Network, trace_network
from trainer.settings import Settings, divisors
from trainer.store.record import RunRecord

_FRACTION_OF_FREE_MEMORY = 0.7
_MAX_GROWTH = 4  # From the largest size that is known to fit to the next that is tried.
_CLEARLY_OVER_BUDGET = 1.15  # A size whose peak is predicted to be over this is not even tried.
_COPIES_OF_WEIGHTS = 3  # The gradients' accumulators, and two slots of the optimizer.

# From a microbatch size to the peak bytes of a replica's tensors, or None if memory ran out.
PeakMeter = Callable[[int], int | None]


class StepMeter(NamedTuple):
    network: Network  # A throwaway copy of the model.
    measure: PeakMeter


def microbatch_limit(
    training_input: TaskInput, settings: Settings, cluster: Cluster, stored_run: RunRecord | None
) -> int | None:
    """Returns the size that is set, or for 'auto' the largest that fits on every worker.

    Sizes are tried on a throwaway copy of the model, so that the run's own state is not touched.

    Raises:
        UserError: If not even one virtual batch fits, or if memory cannot be measured.
    """
    if settings.microbatch_size != "auto":
        return settings.microbatch_size
    if stored_run and stored_run.microbatch["reason"] == microbatch_conditions(settings, cluster):
        return stored_run.microbatch["size"]

    budget = settings.memory_budget
    if budget is None and cluster.device == "CPU":
        # A CPU does not refuse memory: the kernel kills the process instead.
        free_bytes = psutil.virtual_memory().available
        budget = int(free_bytes * _FRACTION_OF_FREE_MEMORY / cluster.replicas)
    precision = settings.precision_on(cluster.device)
    with step_meter(training_input, settings, cluster.device, precision, cluster.strategy) as meter:
        planner = MicrobatchPlanner(meter.network, training_input, settings, cluster)
        sizes = list(planner.options())
        # Smaller ones are tried too, to tell which virtual batch would fit.
        peaks = largest_that_fits([*divisors(sizes[0])[:-1], *sizes], meter.measure, budget)

    size = int(cluster.exchange([max(peaks, default=0)]).min())
    if 0 < size < sizes[0]:
        raise planner.too_large_error(f"Only {size} examples fit", size, bool(stored_run))
    if not size:
        raise UserError(
            f"Not even one example fits in {_megabytes(budget) if budget else 'the device'}. "
            "Raise Settings.memory_budget, use a smaller input or model, or set "
            "Settings.recompute = True or Settings.precision = 'bfloat16'."
        )
    of_budget = f" of {_megabytes(budget)}" if budget else ""
    peak = f", which peaks at {_megabytes(peaks[size])}{of_budget}" if peaks.get(size) else ""
    say(f"MICROBATCH_SIZE 'auto' chose {size}{peak}.")
    return size


def microbatch_conditions(settings: Settings, cluster: Cluster) -> dict[str, Any]:
    """What the choice of 'auto' depends on. While it is the same, a resume keeps the size."""
    return {
        "on": cluster.description,
        "precision": settings.precision_on(cluster.device),
        "microbatch_size": settings.microbatch_size,
        "memory_budget": settings.memory_budget,
        "recompute": settings.recompute,
    }


def largest_that_fits(sizes: list[int], measure: PeakMeter, budget: int | None) -> dict[int, int]:
    """Searches upwards through `sizes`, and returns the peak bytes of each that it found to fit."""
    peaks: dict[int, int] = {}
    while sizes:
        if budget and len(peaks) > 1:
            limit = _CLEARLY_OVER_BUDGET * budget
            sizes = [size for size in sizes if _predicted_peak(size, peaks) <= limit]
            if not sizes:
                break
        largest_to_try = max(peaks, default=0) * _MAX_GROWTH
        size = max((size for size in sizes if size <= largest_to_try), default=sizes[0])
        peak = measure(size)
        if peak is not None and (not budget or peak <= budget):
            peaks[size] = peak
            sizes = [larger for larger in sizes if larger > size]
        else:
            sizes = [smaller for smaller in sizes if smaller < size]
    return peaks


def _predicted_peak(size: int, peaks: Mapping[int, int]) -> float:
    smallest = min(peaks)
    largest = max(peaks)
    bytes_per_example = (peaks[largest] - peaks[smallest]) / (largest - smallest)
    return peaks[largest] + bytes_per_example * (size - largest)


@contextlib.contextmanager
def step_meter(
    training_input: TaskInput,
    settings: Settings,
    device: str,
    precision: str,
    strategy: tf.distribute.Strategy | None = None,
) -> Iterator[StepMeter]:
    """Builds a copy of the model, and yields a function that measures the peak memory of its step.

    The peak is 0 where it cannot be measured, as on a pod: there a size fits unless it is refused.
    """
    task, spec = training_input.task, training_input.spec
    # Some ops refuse zeros, as cuDNN does a sequence that is masked throughout.
    options = dataclasses.replace(settings.input, cache_bytes=0, prefetch_bytes=0, service=None)
    plan = dataclasses.replace(training_input.plan, batch_size=1, options=options)
    example = next(iter(on_one_host(task, plan)))
    default_strategy = tf.distribute.get_strategy()
    strategy = strategy or default_strategy
    device_name = strategy.extended.worker_devices[0] if device == "TPU" else f"{device}:0"
    bytes_before = _bytes_in_use(device, device_name, settings)

    with tf.device(device_name):
        built = build_model(
            task,
            spec,
            default_strategy,
            precision=precision,
            recomputes=settings.recompute,
            virtual_batch_size=settings.virtual_batch_size,
            is_bitwise=settings.bitwise,
        )
        network = trace_network(task, built, spec, default_strategy)
        copies = _COPIES_OF_WEIGHTS
        if settings.optimization.ema_decay:
            copies += 1
        if settings.bitwise:  # The accumulators and each gradient are also held in 64 bits.
            copies += 3
        # These take up the room that the rest of the training state would.
        ballast = [
            tf.ones_like(variable) for variable in network.trainable.values() for _ in range(copies)
        ]

    method = choose_gradient_method(task, network, settings.global_batch_size)
    with silenced():  # The run's own model says why it cannot be compiled.
        compiles = device == "TPU" or xla.resolve_for_model(settings, task, network, spec).xla
    step = tf.function(
        lambda batch: method.compute_gradients(network.objectives, batch),
        jit_compile=compiles,
    )

    def on_first_device(batch: Batch) -> Summands:
        with tf.device(device_name):
            return step(batch)

    run_step = on_devices(strategy, on_first_device)

    def measure(size: int) -> int | None:
        if bytes_before is not None:
            tf.config.experimental.reset_memory_stats(device_name)
        try:
            batch = tf.nest.map_structure(lambda row: tf.repeat(row, size, axis=0), example)
            run_step(batch).others.numpy()  # Reading waits for the device.
        except tf.errors.ResourceExhaustedError:
            return None
        if bytes_before is None:
            return 0
        return int(tf.config.experimental.get_memory_info(device_name)["peak"] - bytes_before)

    yield StepMeter(network, measure)
    ballast.clear()


def _bytes_in_use(device: str, device_name: str, settings: Settings) -> int | None:
    """Returns None if TensorFlow cannot measure the device, and the search can do without."""
    gc.collect()
    try:
        return tf.config.experimental.get_memory_info(device_name)["current"]
    except ValueError as error:
        if device != "CPU" and not settings.memory_budget:
            return None
        fix = "set TF_CPU_ALLOCATOR_USE_BFC=true" if device == "CPU" else "drop memory_budget"
        raise UserError(
            "TensorFlow cannot measure this device's memory. Give MICROBATCH_SIZE a number, "
            f"or {fix}."
        ) from error


@contextlib.contextmanager
def explaining_out_of_memory(microbatch_size: int) -> Iterator[None]:
    """Turns TensorFlow's out-of-memory error into a `UserError` that says what to change."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise UserError(
            f"Out of memory with microbatches of {microbatch_size}. Set MICROBATCH_SIZE = 'auto' "
            "or a smaller number: the global batch stays the same. A model with BatchNorm may need "
            "a VIRTUAL_BATCH_SIZE as small. Settings.recompute = True and "
            "Settings.precision = 'bfloat16' save more."
        ) from error


def _megabytes(byte_count: float) -> str:
    return f"{byte_count / 1e6:,.0f} MB"
