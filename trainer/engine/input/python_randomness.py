"""Makes Python's and NumPy's global generators follow a seed, within code that tf.data calls."""

import collections
import contextlib
import itertools
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from data_io.base import json_values

# Code that draws random numbers must hold a lock. Code that has drawn none in this many calls is
# left alone from then on, so that it can run in parallel. Any later draws are not seeded.
_CALLS_WATCHED = 32
_SECONDS_FOR_LOCK = 10


def seeded_generator(generator: Callable[..., Any], seed: int) -> Callable[..., Any]:
    """Wraps the generator of `Dataset.from_generator`. Each pass over it gets its own state."""
    passes: collections.Counter[str] = collections.Counter()

    def generate(*args: Any) -> Iterator[Any]:
        key = repr(args)
        passes[key] += 1
        state = _GlobalRandomState(int(json_values.json_digest([seed, key, passes[key]])[:8], 16))
        with state.installed():
            items = iter(generator(*args))
        for count in itertools.count():
            if count == _CALLS_WATCHED and not state.has_been_drawn_from():
                yield from items
                return
            with state.installed():
                try:
                    item = next(items)
                except StopIteration:
                    return
            yield item

    return generate


def seeded_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the function of `tf.numpy_function`. The result takes a seed as its first argument."""
    calls = itertools.count()
    draws = False

    def call(seed: Any, *args: Any) -> Any:
        nonlocal draws
        if next(calls) >= _CALLS_WATCHED and not draws:
            return function(*args)
        state = _GlobalRandomState(int(seed))
        with state.installed():
            result = function(*args)
        draws = draws or state.has_been_drawn_from()
        return result

    return call


class _GlobalRandomState:
    """A state for the global generators of Python and NumPy."""

    _lock = threading.RLock()

    def __init__(self, seed: int) -> None:
        self._python: Any = random.Random(seed).getstate()
        self._numpy: Any = np.random.RandomState(seed).get_state()
        self._initial_state = self._comparable()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Gives the global generators this state for the length of the block."""
        # A generator may itself read another generator's dataset, and must not wait for ever.
        # After the timeout it goes on without the lock, and its numbers may then not repeat.
        is_locked = self._lock.acquire(timeout=_SECONDS_FOR_LOCK)
        self._swap()
        try:
            yield
        finally:
            self._swap()
            if is_locked:
                self._lock.release()

    def has_been_drawn_from(self) -> bool:
        return self._comparable() != self._initial_state

    def _swap(self) -> None:
        python = random.getstate()
        numpy = np.random.get_state()
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        self._python = python
        self._numpy = numpy

    def _comparable(self) -> tuple[Any, ...]:
        _, key, position, *_ = self._numpy
        return self._python, key.tobytes(), position
