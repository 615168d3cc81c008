"""Makes the dataset of a user's `input_fn` a function of the run's seed.

While `input_fn` runs, tf.data's transformations are replaced by repeatable ones. The user's code
needs no change.
"""

import contextlib
import dataclasses
import inspect
import os
import random
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

from data_io.base.internals import with_autograph
from data_io.pipeline import Batch, Plan
from trainer.engine.input import file_caches, python_randomness
from trainer.model.building import preserving_global_state
from trainer.model.randomness import seeded_ops

# tf.data's own default is the number of cores, which would give each machine another order.
_CYCLE_LENGTH = 16
_SALTS_PER_HOST = 1 << 23
# The functions that these modules hand to tf.data are repeatable already.
_REPEATABLE_MODULES = ("data_io.", "tensorflow.python.data.")


@contextlib.contextmanager
def seeded(
    plan: Plan, host: int, last_batch_call: int | None = None
) -> Iterator["SeededTransformations"]:
    """Makes the transformations that are called within the block repeatable.

    Shuffles are the same on every host, so that shuffling before sharding is right. Augmentation
    differs between hosts. In evaluation, every pass over the dataset is the same.

    Args:
        plan: What `input_fn` is asked for.
        host: The number of the input pipeline.
        last_batch_call: Which call of `batch`, from 1, is to keep its remainder in any case.
    """
    seeding = SeededTransformations(plan, host, last_batch_call)
    thread = threading.get_ident()

    def patch(owner: Any, name: str, replacement: Callable[..., Any]) -> Any:
        original = getattr(owner, name)

        def patched(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return original(*args, **kwargs)
            arguments = inspect.signature(original).bind(*args, **kwargs).arguments
            return replacement(original, arguments)

        return mock.patch.object(owner, name, patched)

    with (
        preserving_global_state(),
        patch(tf.data.Dataset, "map", seeding.map),
        patch(tf.data.Dataset, "flat_map", seeding.map),
        patch(tf.data.Dataset, "interleave", seeding.interleave),
        patch(tf.data.Dataset, "filter", seeding.filter),
        patch(tf.data.Dataset, "shuffle", seeding.shuffle),
        patch(tf.data.Dataset, "batch", seeding.batch),
        patch(tf.data.Dataset, "padded_batch", seeding.batch),
        patch(tf.data.Dataset, "cache", seeding.cache),
        patch(tf.data.Dataset, "from_generator", seeding.from_generator),
        patch(tf, "numpy_function", seeding.python_function),
        patch(tf, "py_function", seeding.python_function),
    ):
        random.seed(plan.seed)
        np.random.seed(plan.seed)
        tf.random.set_seed(plan.seed)
        yield seeding


Method = Callable[..., tf.data.Dataset]
Arguments = dict[str, Any]  # Those of a call of a Method, by name. The dataset is `self`.


@dataclasses.dataclass
class SeededTransformations:
    """Each public method replaces the function of its name, which it gets as `original`."""

    plan: Plan
    host: int
    last_batch_call: int | None
    batch_calls: int = 0
    # Shared by all transformations, so that ops that were given equal seeds still draw alike.
    salt_offsets: dict[Hashable, int] = dataclasses.field(default_factory=dict)

    def map(self, original: Method, arguments: Arguments) -> tf.data.Dataset:
        arguments.pop("deterministic", None)
        seeded_dataset = self._with_element_seeds(original, arguments, "map_func")
        return original(**arguments) if seeded_dataset is None else seeded_dataset

    def interleave(self, original: Method, arguments: Arguments) -> tf.data.Dataset:
        if _is_left_to_tf_data(arguments.get("cycle_length")):
            parallel_calls = arguments.get("num_parallel_calls") or 1
            arguments["cycle_length"] = max(_CYCLE_LENGTH, parallel_calls)
        return self.map(original, arguments)

    def filter(self, original: Method, arguments: Arguments) -> tf.data.Dataset:
        pairs = self._with_element_seeds(original, arguments, "predicate")
        return original(**arguments) if pairs is None else pairs.map(_without_seed)

    def shuffle(self, original: Method, arguments: Arguments) -> tf.data.Dataset:
        if arguments.get("seed") is None and _is_within_element():
            arguments["seed"] = _seed_of_outer_element()
        if not self.plan.training:
            arguments["reshuffle_each_iteration"] = False
        return original(**arguments)

    def from_generator(self, original: Method, arguments: Arguments) -> tf.data.Dataset:
        generator = python_randomness.seeded_generator(arguments["generator"], self.plan.seed)
        return original(**arguments | {"generator": generator})

    def python_function(self, original: Callable[..., Any], arguments: Arguments) -> Any:
        if arguments.get("inp") is not None and _is_within_element():
            arguments["func"] = python_randomness.seeded_function(arguments["func"])
            arguments["inp"] = [_seed_of_outer_element(), *arguments["inp"]]
        return original(**arguments)

    def batch(self, original: Method, arguments: Arguments) -> tf.data.Dataset:
        if tf.executing_eagerly():  # Within a function it makes one example, such as a window.
            self.batch_calls += 1
            if self.batch_calls == self.last_batch_call:
                arguments["drop_remainder"] = False
        return original(**arguments)

    def cache(self, original: Method, arguments: Arguments) -> tf.data.Dataset:
        filename = arguments.get("filename")
        if self.plan.is_remote or not isinstance(filename, str | os.PathLike) or not filename:
            return original(**arguments)
        return file_caches.private_cache(
            lambda name: original(**arguments | {"filename": name}), os.fspath(filename)
        )

    def _with_element_seeds(
        self, original: Method, arguments: Arguments, parameter: str
    ) -> tf.data.Dataset | None:
        """Applies the transformation to (element, seed) pairs, so its function can be seeded.

        Returns None if the function turns out to have no random ops.
        """
        dataset = arguments["self"]
        function = arguments[parameter]
        if (getattr(function, "__module__", None) or "").startswith(_REPEATABLE_MODULES):
            return None
        contexts: list[seeded_ops.SeedContext] = []

        def call(element: Any, seed: tf.Tensor | None = None) -> Any:
            if isinstance(element, Batch):  # Its own seeds follow its place in the run.
                seeds = tf.reshape(element.seeds, [-1, 2])[:1]
                salt = seeded_ops.WHOLE_BATCH
            else:
                seeds = tf.bitcast(seed, tf.int32)[None]
                salt = (seeded_ops.PREPROCESS + self.host * _SALTS_PER_HOST) % 2**32
            context = seeded_ops.SeedContext(
                seeds,
                salt=salt,
                salt_offsets=self.salt_offsets,
                uses_stateless_ops=not isinstance(element, Batch),
            )
            contexts.append(context)
            with seeded_ops.seeding(context):
                unpacked = element if type(element) is tuple else (element,)
                return with_autograph(function)(*unpacked)

        outer = seeded_ops.current()
        op_count_before = len(outer.random_ops) if outer else 0
        if not isinstance(dataset.element_spec, Batch):
            dataset = tf.data.Dataset.zip((dataset, self._element_seeds()))
        result = original(**{**arguments, "self": dataset, parameter: call})
        if any(context.random_ops or context.seed_tensors for context in contexts):
            return result
        if outer:  # The seed that was drawn for the pairs is not needed after all.
            del outer.random_ops[op_count_before:]
        return None

    def _element_seeds(self) -> tf.data.Dataset:
        seed = _seed_of_outer_element() if _is_within_element() else self.plan.seed
        return tf.data.Dataset.random(seed, rerandomize_each_iteration=self.plan.training)


def _is_within_element() -> bool:
    """Whether a function is being traced whose random ops follow its element's seed."""
    return not tf.executing_eagerly() and seeded_ops.current() is not None


def _is_left_to_tf_data(cycle_length: Any) -> bool:
    return cycle_length is None or (isinstance(cycle_length, int) and cycle_length < 0)


def _without_seed(element: Any, seed: tf.Tensor | None = None) -> Any:
    return element


def _seed_of_outer_element() -> tf.Tensor:
    """A seed for what is made within a function, such as the datasets of `interleave`.

    This random op is seeded like any other, and so follows the function's element.
    """
    return tf.random.uniform([], 1, tf.int32.max, tf.int64)
