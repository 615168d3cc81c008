"""Timing one turn. It imports nothing of Lockstep's, so that peers' processes can use it."""

import gc
import time
from collections.abc import Callable

import orbit
import tensorflow as tf

Contender = Callable[[], float]  # One turn. Returns examples a second.


def timed(work: Callable[[], object], examples: int) -> Contender:
    """Runs `work` once now, so that its tracing is not counted."""
    work()
    return lambda: _rate(work, examples)


def training(trainer: orbit.StandardTrainer, steps: int, batch: int) -> Contender:
    """Each turn starts its own input, or buffers would fill in the other contenders' time."""

    def turn(steps: int = steps) -> float:
        trainer.train(tf.constant(1 + steps // 10))
        rate = _rate(lambda: trainer.train(tf.constant(steps)), steps * batch)
        del trainer._train_iter  # As `Trainer.end_input` does, which the peer lacks.
        trainer._train_iter = None
        gc.collect()
        return rate

    turn(1)  # Traces.
    return turn


def _rate(work: Callable[[], object], examples: int) -> float:
    started = time.perf_counter()
    work()
    return examples / (time.perf_counter() - started)
