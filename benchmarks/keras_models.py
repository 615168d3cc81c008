"""Keras 3 models and their data, the same for every trainer. This imports nothing of Lockstep's.

Run as a program, with KERAS_BACKEND set, it is a peer for `harness.peer_process`.
"""

import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import layers

_VOCABULARY = 5000
_EMBEDDING_ROWS = 1_000_000


class Problem(NamedTuple):
    build: Callable[[], keras.Model]
    optimizer: Callable[[], keras.Optimizer]
    input_shape: tuple[int, ...]
    input_values: int  # The number of different integers in the input, or 0 for floats.
    batch_size: int
    steps: int  # Of one turn.

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        shape = (self.steps * self.batch_size, *self.input_shape)
        targets = rng.random((shape[0], 1), np.float32)
        if self.input_values:
            return rng.integers(0, self.input_values, shape, np.int32), targets
        return rng.random(shape, np.float32), targets

    def compiled(self, **options: object) -> keras.Model:
        model = self.build()
        model.compile(self.optimizer(), "mse", **options)
        return model


def _mlp() -> keras.Model:
    hidden = [layers.Dense(256, "relu"), layers.Dense(256, "relu")]
    return keras.Sequential([keras.Input([256]), *hidden, layers.Dense(1)])


def _transformer() -> keras.Model:
    tokens = keras.Input([32], dtype="int32")
    x = layers.Embedding(_VOCABULARY, 64)(tokens)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(256, "relu")(x)))
    return keras.Model(tokens, layers.Dense(1)(layers.GlobalAveragePooling1D()(x)))


def _cnn() -> keras.Model:
    parts = [keras.Input([64, 64, 3])]
    for channels, stride in ((16, 2), (32, 2), (32, 1), (64, 2), (64, 1), (128, 2), (128, 1)):
        convolution = layers.Conv2D(channels, 3, stride, "same", use_bias=False)
        parts += [convolution, layers.BatchNormalization(), layers.ReLU()]
    return keras.Sequential([*parts, layers.GlobalAveragePooling2D(), layers.Dense(1)])


def _embedding() -> keras.Model:
    lookup = [layers.Embedding(_EMBEDDING_ROWS, 32), layers.GlobalAveragePooling1D()]
    ids = keras.Input([16], dtype="int32")
    return keras.Sequential([ids, *lookup, layers.Dense(64, "relu"), layers.Dense(1)])


PROBLEMS = {
    "mlp": Problem(_mlp, keras.optimizers.Adam, (256,), 0, 256, 1024),
    "transformer": Problem(_transformer, keras.optimizers.Adam, (32,), _VOCABULARY, 64, 96),
    "cnn": Problem(_cnn, keras.optimizers.Adam, (64, 64, 3), 0, 32, 96),
    "embedding_adam": Problem(_embedding, keras.optimizers.Adam, (16,), _EMBEDDING_ROWS, 256, 16),
    "embedding_sgd": Problem(_embedding, keras.optimizers.SGD, (16,), _EMBEDDING_ROWS, 256, 128),
}


def fit_contender(problem: Problem, steps_per_execution: int, jit: bool) -> Callable[[], float]:
    """Times whole calls of `fit`, after one that traces and compiles."""
    model = problem.compiled(steps_per_execution=steps_per_execution, jit_compile=jit)
    inputs, targets = problem.data()

    def take_turn() -> float:
        started = time.perf_counter()
        model.fit(inputs, targets, problem.batch_size, verbose=0)
        return len(inputs) / (time.perf_counter() - started)

    take_turn()
    return take_turn


if __name__ == "__main__":
    print("ready", flush=True)
    contenders = {}
    for line in sys.stdin:
        if line not in contenders:
            name, steps_per_execution, compiler = line.split()
            contenders[line] = fit_contender(
                PROBLEMS[name], int(steps_per_execution), compiler == "xla"
            )
        print(contenders[line](), flush=True)
