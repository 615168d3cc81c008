"""Makes the dataset of a user's `input_fn` a function of the run's seed.

While `input_fn` runs, tf.data's transformations are replaced by repeatable ones. The user's code
needs no change.
"""

import collections
import contextlib
import dataclasses
import inspect
import itertools
import random
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

from data_io import files
from data_io.pipeline import Batch
from trainer import internals
from trainer.model import randomness
from trainer.model.network import sparing_the_caller

# tf.data's own default is the number of cores, which would give each machine another order.
_CYCLE_LENGTH = 16
_SALTS_A_HOST = 1 << 23
_ITEMS_WATCHED, _SECONDS_FOR_LOCK = 32, 10
# The functions that these hand to tf.data are repeatable already.
_REPEATABLE_MODULES = ("data_io.", "tensorflow.python.data.")


@contextlib.contextmanager
def seeded(seed: int, host: int, training: bool) -> Iterator[None]:
    """Around a call of `input_fn`.

    Shuffles are the same on every host, so that shuffling before sharding is right. Augmentation
    differs between hosts. In evaluation, every pass over the dataset is the same.
    """
    seeding, thread = _Seeding(seed, host, training), threading.get_ident()
    replacements: dict[str, Callable[..., tf.data.Dataset]] = {
        "map": seeding.map,
        "flat_map": seeding.map,
        "interleave": seeding.interleave,
        "filter": seeding.filter,
        "shuffle": seeding.shuffle,
        "from_generator": seeding.from_generator,
    }

    def replaced(name: str) -> Callable[..., tf.data.Dataset]:
        original = getattr(tf.data.Dataset, name)

        def method(*args: Any, **kwargs: Any) -> tf.data.Dataset:
            if threading.get_ident() != thread:
                return original(*args, **kwargs)
            arguments = inspect.signature(original).bind(*args, **kwargs).arguments
            return replacements[name](original, arguments)

        return method

    methods: dict[str, Any] = {name: replaced(name) for name in replacements}
    with sparing_the_caller(), mock.patch.multiple(tf.data.Dataset, **methods):
        random.seed(seed)
        np.random.seed(seed)
        tf.random.set_seed(seed)
        yield


Method = Callable[..., tf.data.Dataset]
Arguments = dict[str, Any]  # Of a call of a Method, by name. The dataset is `self`.


@dataclasses.dataclass
class _Seeding:
    seed: int
    host: int
    training: bool
    # Shared by all transformations, so that ops that were given equal seeds still draw alike.
    streams: dict[Hashable, int] = dataclasses.field(default_factory=dict)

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
        if arguments.get("seed") is None and not tf.executing_eagerly():
            arguments["seed"] = _seed_of_outer_element()
        if not self.training:
            arguments["reshuffle_each_iteration"] = False
        return original(**arguments)

    def from_generator(self, original: Method, arguments: Arguments) -> tf.data.Dataset:
        if self.training:
            arguments["generator"] = _with_own_random_state(arguments["generator"], self.seed)
        return original(**arguments)

    def _with_element_seeds(
        self, original: Method, arguments: Arguments, parameter: str
    ) -> tf.data.Dataset | None:
        """The transformation of (element, seed) pairs. None if its function draws nothing."""
        dataset, function = arguments["self"], arguments[parameter]
        if (getattr(function, "__module__", None) or "").startswith(_REPEATABLE_MODULES):
            return None
        pinnings: list[randomness.Pinning] = []

        def call(element: Any, seed: tf.Tensor) -> Any:
            if isinstance(element, Batch):  # Its own seeds follow its place in the run.
                seeds, salt = tf.reshape(element.seeds, [-1, 2])[:1], randomness.WHOLE_BATCH
            else:
                seeds = tf.bitcast(seed, tf.int32)[None]
                salt = (randomness.PREPROCESS + self.host * _SALTS_A_HOST) % 2**32
            pinnings.append(randomness.Pinning(seeds, salt=salt, streams=self.streams))
            with randomness.pinned(pinnings[-1]):
                unpacked = element if type(element) is tuple else (element,)
                return internals.with_autograph(function)(*unpacked)

        outer = randomness.current()
        draws_before = len(outer.draws) if outer else 0
        pairs = tf.data.Dataset.zip((dataset, self._element_seeds()))
        result = original(**{**arguments, "self": pairs, parameter: call})
        if any(pinning.draws or pinning.sources for pinning in pinnings):
            return result
        if outer:  # The seed that was drawn for the pairs is not needed after all.
            del outer.draws[draws_before:]
        return None

    def _element_seeds(self) -> tf.data.Dataset:
        seed = self.seed if tf.executing_eagerly() else _seed_of_outer_element()
        return tf.data.Dataset.random(seed, rerandomize_each_iteration=self.training)


def _is_left_to_tf_data(cycle_length: Any) -> bool:
    return cycle_length is None or (isinstance(cycle_length, int) and cycle_length < 0)


def _without_seed(element: Any, seed: tf.Tensor) -> Any:
    return element


def _seed_of_outer_element() -> tf.Tensor:
    """For a dataset that is made within a function, such as that of `interleave`."""
    return tf.random.uniform([], 1, tf.int32.max, tf.int64)


def _with_own_random_state(generator: Callable[..., Any], seed: int) -> Callable[..., Any]:
    """Python's and NumPy's global generators then follow the seed, whatever else uses them."""
    passes: collections.Counter[str] = collections.Counter()

    def seeded_generator(*args: Any) -> Iterator[Any]:
        key = repr(args)
        passes[key] += 1
        state = _GlobalRandomState(int(files.digest([seed, key, passes[key]])[:8], 16))
        with state.installed():
            items = iter(generator(*args))
        for count in itertools.count():
            # One that has drawn nothing by now runs as it is, and so in parallel with others.
            if count == _ITEMS_WATCHED and not state.has_been_drawn_from():
                yield from items
            with state.installed():
                try:
                    item = next(items)
                except StopIteration:
                    return
            yield item

    return seeded_generator


class _GlobalRandomState:
    """A state for the global generators of Python and NumPy."""

    _lock = threading.RLock()

    def __init__(self, seed: int) -> None:
        self._python: Any = random.Random(seed).getstate()
        self._numpy: Any = np.random.RandomState(seed).get_state()
        self._at_first = self._comparable()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        # A generator may itself read another generator's dataset, and must not wait for ever.
        is_locked = self._lock.acquire(timeout=_SECONDS_FOR_LOCK)
        self._swap()
        try:
            yield
        finally:
            self._swap()
            if is_locked:
                self._lock.release()

    def has_been_drawn_from(self) -> bool:
        return self._comparable() != self._at_first

    def _swap(self) -> None:
        python, numpy = random.getstate(), np.random.get_state()
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        self._python, self._numpy = python, numpy

    def _comparable(self) -> tuple[Any, ...]:
        _, key, position, *_ = self._numpy
        return self._python, key.tobytes(), position
