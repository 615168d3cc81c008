"""Seeds the random ops in a `preprocess` that ignores the seed that it is given."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.pipeline import Augmentation
from tasks.base import Task, schema_for_preprocess
from trainer.internals import keras_layers
from trainer.model import graphs, tracing
from trainer.model.randomness import seeded_ops
from trainer.model.randomness.seeded_ops import PREPROCESS, RandomOp, SeedContext, SeededBy

# Keras's augmentation layers augment unless they are told not to.
IN_EVALUATION = Augmentation(lambda seeds: keras_layers.in_inference(), one_at_a_time=False)
# Stands among the types of unseeded ops, for a `preprocess` that calls NumPy as it is traced.
IN_NUMPY = "np.random, which runs only once for all examples"


@dataclasses.dataclass(frozen=True)
class PreprocessTrace:
    """A trace of `preprocess`, with the randomness in it that does not come from its seed."""

    function: graphs.Traced
    random_ops: Sequence[RandomOp]  # Those that Lockstep can seed.
    unseeded_ops: Sequence[str]  # The types of those that it cannot.

    @property
    def is_random(self) -> bool:
        return bool(self.random_ops or self.unseeded_ops)

    def augmentation(self, vectorized: bool) -> Augmentation | None:
        """How the input pipeline is to seed `preprocess`. None if there is nothing to seed."""
        if not self.is_random:
            return None
        # One random number for many examples would depend on how they happen to be grouped.
        is_per_example = all(
            op.seeded_by is SeededBy.EXAMPLE or op.is_seed for op in self.random_ops
        )
        if vectorized and is_per_example:
            seeding = functools.partial(_seeding_many_examples, self.random_ops)
            return Augmentation(seeding, one_at_a_time=False)
        return Augmentation(_seeding_one_example, one_at_a_time=True)


def trace_randomness(task: Task, training: bool) -> PreprocessTrace:
    """Traces the task's `preprocess`, and finds its random ops."""
    specs = {name: field.spec for name, field in schema_for_preprocess(task).fields.items()}
    batch_size = tracing.unusual_size(specs.values())
    contexts: list[SeedContext] = []  # `tf.function` may trace twice.

    @contextlib.contextmanager
    def recording() -> Iterator[None]:
        with _seeding_many_examples((), tf.zeros([batch_size, 2], tf.int32)) as context:
            contexts.append(context)
            yield

    numpy_state = _numpy_state()
    function = tracing.trace_preprocess(task, specs, training, batch_size, recording)
    unseeded_ops = graphs.unseeded_random_ops(function)
    if _numpy_state() != numpy_state:
        unseeded_ops.append(IN_NUMPY)
    return PreprocessTrace(function, contexts[-1].random_ops, unseeded_ops)


def seeding_whole_batch(seeds: tf.Tensor) -> contextlib.AbstractContextManager[SeedContext]:
    """Seeds the random ops of code that transforms a whole batch, by its first example."""
    return seeded_ops.seeding(SeedContext(seeds[:1], salt=seeded_ops.WHOLE_BATCH))


def _seeding_one_example(seed: tf.Tensor) -> contextlib.AbstractContextManager[SeedContext]:
    return seeded_ops.seeding(SeedContext(tf.reshape(seed, [1, 2]), salt=PREPROCESS))


def _seeding_many_examples(
    known_ops: Sequence[RandomOp], seeds: tf.Tensor
) -> contextlib.AbstractContextManager[SeedContext]:
    context = SeedContext(seeds, lambda: tf.zeros([1, 2], tf.int32), known_ops, PREPROCESS)
    return seeded_ops.seeding(context)


def _numpy_state() -> tuple[Any, ...]:
    _, key, *position = np.random.get_state()
    return np.asarray(key).tobytes(), *position
