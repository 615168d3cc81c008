"""Makes contenders: functions that take one timed turn, and return their examples per second.

This module imports nothing of Lockstep's, so that the peers' processes can use it.
"""

import gc
import time
from collections.abc import Callable, Iterable

import keras
import orbit
import tensorflow as tf

Contender = Callable[[], float]
TURN_SECONDS = 4


def function_contender(work: Callable[[], object], examples: int) -> Contender:
    """Times calls of `work`. It calls `work` once now, so that tracing is not counted."""
    work()
    return lambda: _measure_call(work, examples)


def dataset_contender(dataset: Iterable[object], batch_size: int) -> Contender:
    """Times a dataset. Each turn starts it afresh, and empties its buffers before it counts."""

    def take_turn() -> float:
        batches = iter(dataset)
        next(batches)
        calls_per_second(lambda: next(batches), seconds=1)
        return batch_size * calls_per_second(lambda: next(batches), TURN_SECONDS)

    return take_turn


def keras_fit_contender(fit: Callable[..., object], steps: int, batch_size: int) -> Contender:
    """Times a `fit` of `steps` steps. As for a trainer, the first tenth is not counted."""

    def take_turn() -> float:
        step_times: list[tuple[int, float]] = []

        def note_time(step: int, logs: object) -> None:
            if step >= steps // 10:
                step_times.append((step, time.perf_counter()))

        fit(callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=note_time)], verbose=0)
        first_step, started = step_times[0]
        last_step, ended = step_times[-1]
        return (last_step - first_step) * batch_size / (ended - started)

    take_turn()  # Traces the step.
    return take_turn


def trainer_contender(
    trainer: orbit.StandardTrainer, steps: int, batch_size: int, warmup: float = 0.1
) -> Contender:
    """Times `steps` steps of an Orbit trainer, after the fraction `warmup` of as many.

    Each turn starts its own input, whose buffers fill during the warm-up. An input that stayed open
    would fill them during the other contenders' turns.
    """

    def take_turn(steps: int = steps) -> float:
        trainer.train(tf.constant(1 + int(steps * warmup)))
        rate = _measure_call(lambda: trainer.train(tf.constant(steps)), steps * batch_size)
        # Ends the input as `Trainer.end_input` does, which Model Garden's trainer lacks.
        del trainer._train_iter
        trainer._train_iter = None
        gc.collect()
        return rate

    take_turn(steps=1)  # Traces the step.
    return take_turn


def calls_per_second(work: Callable[[], object], seconds: float) -> float:
    """Calls `work` repeatedly for that long, and returns the rate."""
    started = time.perf_counter()
    count = 0
    while (elapsed := time.perf_counter() - started) < seconds:
        work()
        count += 1
    return count / elapsed


def _measure_call(work: Callable[[], object], examples: int) -> float:
    started = time.perf_counter()
    work()
    return examples / (time.perf_counter() - started)
