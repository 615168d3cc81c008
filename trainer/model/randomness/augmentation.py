"""Randomness in `preprocess` that ignores its seed, tied to the example all the same."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.pipeline import Augmentation
from tasks.base import Task
from trainer import internals
from trainer.model import graphs, tracing
from trainer.model.randomness import seeded_ops
from trainer.model.randomness.seeded_ops import PREPROCESS, Draw, Pinning, Tie

# Keras's augmentation layers augment unless they are told not to.
IN_EVALUATION = Augmentation(lambda seeds: internals.in_inference(), one_at_a_time=False)
IN_NUMPY = "np.random, which runs only once for all examples"


@dataclasses.dataclass(frozen=True)
class Survey:
    draws: Sequence[Draw]
    is_random: bool  # Whether it draws at all, other than by its seed.
    unpinned: Sequence[str]  # The types of random ops for which there is no stand-in.
    traced: graphs.Traced

    def augmentation(self, vectorized: bool) -> Augmentation | None:
        """One number for many examples would depend on how they are grouped, so each goes alone."""
        if not self.is_random:
            return None
        by_example = all(draw.tie is Tie.EXAMPLE or draw.is_seed for draw in self.draws)
        draws = self.draws if vectorized and by_example else None
        return Augmentation(functools.partial(_pinned, draws), one_at_a_time=draws is None)


def survey(task: Task, training: bool) -> Survey:
    fields = {name: field.spec for name, field in task.schema.fields.items()}
    size, found = tracing.unusual_size(fields.values()), list[Pinning]()

    @contextlib.contextmanager
    def watching() -> Iterator[None]:
        with _pinned((), tf.zeros([size, 2], tf.int32)) as pinning:
            found.append(pinning)
            yield

    before = _state_of_numpy()
    traced = tracing.trace_preprocess(task, fields, training, size, watching)
    unpinned = graphs.unpinned_randomness(traced) + [IN_NUMPY] * (_state_of_numpy() != before)
    return Survey(found[-1].draws, bool(found[-1].draws or unpinned), unpinned, traced)


def pinned_batch(seeds: tf.Tensor) -> contextlib.AbstractContextManager[Pinning]:
    """Its draws follow the batch's first example."""
    return seeded_ops.pinned(Pinning(seeds[:1], salt=seeded_ops.WHOLE_BATCH))


def _state_of_numpy() -> tuple[Any, ...]:
    _, key, *place = np.random.get_state()
    return np.asarray(key).tobytes(), *place


def _pinned(
    draws: Sequence[Draw] | None, seeds: tf.Tensor
) -> contextlib.AbstractContextManager[Pinning]:
    """Without `draws`, for one example."""
    if draws is None:
        return seeded_ops.pinned(Pinning(tf.reshape(seeds, [1, 2]), salt=PREPROCESS))
    return seeded_ops.pinned(Pinning(seeds, lambda: tf.zeros([1, 2], tf.int32), draws, PREPROCESS))
