"""A checkpoint's proof: what its model answered to a made-up input.

Weights alone do not make a model. If its code is edited, or a constant in it comes out otherwise,
the same weights give other answers, and that is refused.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.pipeline import Batch
from trainer import internals
from trainer.cluster.strategy import on_devices
from trainer.model import tracing
from trainer.model.graphs import Traced
from trainer.model.network import Network

Proof = Mapping[str, np.ndarray]
Probe = Callable[[Batch], list[tf.Tensor]]
_ROWS, _VALUES_A_ROW = 3, 256
# How far rounding may move an answer, over its size. Accelerators shorten float32 products too.
_ON_A_CPU, _ON_AN_ACCELERATOR, _IN_16_BITS = 1e-3, 0.05, 0.3


class Prover:
    def __init__(
        self, network: Network, spec: Batch, strategy: tf.distribute.Strategy, device: str = "CPU"
    ) -> None:
        self._output_spec: Any = None
        self._tolerance = _ON_A_CPU if device == "CPU" else _ON_AN_ACCELERATOR
        if network.precision != "float32":
            self._tolerance = _IN_16_BITS

        def answer(batch: Batch) -> list[tf.Tensor]:
            with network.pinned(batch, training=False):
                structure = network(batch.features, training=False)
            self._output_spec = tf.nest.map_structure(tf.type_spec_from_value, structure)
            outputs = tf.nest.flatten(structure)
            return [_sample(x) for x in outputs if isinstance(x, tf.Tensor) and x.dtype.is_floating]

        def probe(batch: Batch) -> list[tf.Tensor]:
            return strategy.experimental_local_results(strategy.run(answer, (batch,)))[0]

        self._network, self._untraced = network, probe
        self._probe, self._spec = on_devices(strategy, probe, autograph=False), spec
        self._repeats: bool | None = None
        self._spare_trace: Traced | None = None

    @property
    def output_spec(self) -> Any:
        """Of the model's outputs in inference, for a small batch."""
        if self._output_spec is None:
            self._traced()
        return self._output_spec

    def _traced(self) -> Traced:
        if self._spare_trace is None:
            self._spare_trace = tracing.trace(self._untraced, _made_up(self._spec))
        return self._spare_trace

    def make(self) -> Proof:
        """With the weights that the model has now. Empty if it has no repeatable answer."""
        return self._make(self._probe)

    def _make(self, probe: Probe) -> Proof:
        try:
            answers = self._answers(probe)
        except tf.errors.InvalidArgumentError:  # It checks its input.
            return {}
        if self._repeats is None:
            self._repeats = all(
                _gap(*x) < _ON_A_CPU for x in zip(answers, self._answers(probe), strict=True)
            )
        if not self._repeats:
            return {}
        named = {str(nth): x for nth, x in enumerate(answers)}
        return named | {"tolerance": np.array(self._tolerance)}

    def apart(self) -> Callable[[Mapping[str, np.ndarray], int], Proof]:
        """`make` for given weights and step. It leaves the model alone, so any thread may call it.

        Only for one replica.
        """
        traced, network = self._traced(), self._network
        self._spare_trace = None  # It is about to read other variables.
        own = [*network.variables.values(), network.step]
        *stand_ins, steps_done = internals.with_stand_ins(traced, own)

        def make(weights: Mapping[str, np.ndarray], step: int) -> Proof:
            steps_done.assign(step)
            for name, variable in zip(network.variables, stand_ins, strict=True):
                variable.assign(weights[name])
            return self._make(traced)

        return make

    def _answers(self, probe: Probe) -> list[np.ndarray]:
        answers = probe(_made_up(self._spec))
        return [np.nan_to_num(values.numpy(), posinf=0, neginf=0) for values in answers]

    def differs_from(self, stored: Proof) -> str | None:
        """By how much, in words, if that is more than rounding."""
        if not stored or not (now := self.make()):
            return None
        tolerance = max(stored["tolerance"], now["tolerance"])
        gaps = [_gap(stored.get(name), now.get(name)) for name in {*stored, *now} - {"tolerance"}]
        gap = max(gaps, default=0)
        return f"by {gap:.1%}, where rounding explains {tolerance:.1%}" if gap > tolerance else None

    def verify(self, stored: Proof, origin: str) -> None:
        if difference := self.differs_from(stored):
            raise UserError(
                f"The model answers differently than when {origin} was saved: {difference}. "
                "Restore the model's code, and make any random constants within `build_model`. To "
                "go on with changed code, start a new run with Settings.init_from."
            )


def _made_up(spec: Batch) -> Batch:
    """Values that nearly any model takes. NumPy promises never to change this generator."""
    generator = np.random.RandomState(0)

    def one(like: tf.TensorSpec) -> tf.Tensor:
        shares = generator.uniform(0.05, 0.95, [_ROWS, *like.shape[1:]])
        if not (like.dtype.is_floating or like.dtype.is_complex):
            shares = (shares * (256 if like.dtype == tf.uint8 else 2)).astype(int)
        return tf.cast(shares, like.dtype)

    numbers = tf.range(_ROWS, dtype=tf.int64)
    seeds = tf.reshape(tf.range(2 * _ROWS), [_ROWS, 2])
    return Batch(tf.nest.map_structure(one, spec.features), (), numbers, seeds)


def _sample(values: tf.Tensor) -> tf.Tensor:
    rows = tf.reshape(values, [_ROWS if values.shape[:1] == [_ROWS] else 1, -1])
    stride = 2 * ((rows.shape[1] or 0) // (2 * _VALUES_A_ROW)) + 1  # Odd, to meet every channel.
    return tf.cast(rows[:, ::stride], tf.float32)


def _gap(then: np.ndarray | None, now: np.ndarray | None) -> float:
    """Of the middle row. Rounding may tip a hard choice in one, and an edit changes all."""
    if then is None or now is None or then.shape != now.shape:
        return 1.0
    then, now = then.astype(float), now.astype(float)
    size = max(np.linalg.norm(then), np.linalg.norm(now)) / np.sqrt(len(then))
    return float(np.median(np.linalg.norm(then - now, axis=1)) / max(size, 1e-3))
