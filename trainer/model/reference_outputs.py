"""Each checkpoint holds its model's outputs for a synthetic input, to be compared when it loads.

Weights alone do not make a model. If the code is edited, or a constant in it comes out otherwise,
the same weights give other outputs, and that is refused.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.pipeline import Batch
from trainer.cluster.placement import on_devices
from trainer.internals import tf_tracing
from trainer.model import tracing
from trainer.model.graphs import Traced
from trainer.model.network import Network

ReferenceOutputs = Mapping[str, np.ndarray]  # By each output's index, and their "tolerance".
_Forward = Callable[[Batch], list[tf.Tensor]]
_EXAMPLES = 3
_VALUES_PER_EXAMPLE = 256  # Roughly how many of each output are kept.
# How far rounding may move an output, relative to its size.
_CPU_TOLERANCE = 1e-3
_ACCELERATOR_TOLERANCE = 0.05  # Accelerators shorten the products of float32 too.
_HALF_PRECISION_TOLERANCE = 0.3


class ModelProbe:
    """Runs a network on the synthetic input, in inference."""

    def __init__(
        self, network: Network, spec: Batch, strategy: tf.distribute.Strategy, device: str = "CPU"
    ) -> None:
        self._network = network
        self._spec = spec
        self._strategy = strategy
        self._tolerance = _CPU_TOLERANCE if device == "CPU" else _ACCELERATOR_TOLERANCE
        if network.precision != "float32":
            self._tolerance = _HALF_PRECISION_TOLERANCE
        self._forward_on_devices = on_devices(strategy, self._forward, autograph=False)
        self._output_spec: Any = None
        self._is_repeatable: bool | None = None
        self._unused_trace: Traced | None = None  # Kept so that `detached` need not trace again.

    @property
    def output_spec(self) -> Any:
        """The specs of the model's outputs in inference, for a small batch."""
        if self._output_spec is None:
            self._unused_trace = self._trace()
        return self._output_spec

    def compute(self) -> ReferenceOutputs:
        """The outputs with the model's present weights. Empty if it has no repeatable ones."""
        return self._compute_with(self._forward_on_devices)

    def detached(self) -> Callable[[Mapping[str, np.ndarray], int], ReferenceOutputs]:
        """Returns `compute` as a function of weights and a step, for one replica only.

        That function leaves the model's variables alone, so it may run beside training.
        """
        traced = self._unused_trace or self._trace()
        self._unused_trace = None  # It is about to read other variables.
        variables = self._network.variables
        *copies, step_copy = tf_tracing.rebind_to_new_variables(
            traced, [*variables.values(), self._network.step]
        )

        def compute(weights: Mapping[str, np.ndarray], step: int) -> ReferenceOutputs:
            step_copy.assign(step)
            for name, copy in zip(variables, copies, strict=True):
                copy.assign(weights[name])
            return self._compute_with(traced)

        return compute

    def describe_difference(self, stored: ReferenceOutputs) -> str | None:
        """Says by how much the model differs from `stored`, if that is more than rounding."""
        if not stored:
            return None
        current = self.compute()
        if not current:
            return None
        tolerance = max(stored["tolerance"], current["tolerance"])
        names = {*stored, *current} - {"tolerance"}
        largest = max(
            (_relative_difference(stored.get(name), current.get(name)) for name in names), default=0
        )
        if largest > tolerance:
            return f"by {largest:.1%}, where rounding explains {tolerance:.1%}"
        return None

    def verify(self, stored: ReferenceOutputs, checkpoint_path: str) -> None:
        """Raises UserError unless the model still gives the outputs that were `stored`."""
        if difference := self.describe_difference(stored):
            raise UserError(
                f"The model answers differently than when {checkpoint_path} was saved: "
                f"{difference}. Restore the model's code, and make any random constants within "
                "`build_model`. To go on with changed code, start a new run with "
                "Settings.init_from."
            )

    def _forward(self, batch: Batch) -> list[tf.Tensor]:
        def replica_forward(batch: Batch) -> list[tf.Tensor]:
            with self._network.seeding(batch, training=False):
                outputs = self._network(batch.features, training=False)
            self._output_spec = tf.nest.map_structure(tf.type_spec_from_value, outputs)
            return [
                _subsample(output)
                for output in tf.nest.flatten(outputs)
                if isinstance(output, tf.Tensor) and output.dtype.is_floating
            ]

        per_replica = self._strategy.run(replica_forward, (batch,))
        return self._strategy.experimental_local_results(per_replica)[0]

    def _trace(self) -> Traced:
        return tracing.trace(self._forward, _synthetic_batch(self._spec))

    def _compute_with(self, forward: _Forward) -> ReferenceOutputs:
        try:
            outputs = self._run(forward)
        except tf.errors.InvalidArgumentError:  # The model checks its input, and refuses this one.
            return {}
        if self._is_repeatable is None:
            pairs = zip(outputs, self._run(forward), strict=True)
            self._is_repeatable = all(
                _relative_difference(first, second) < _CPU_TOLERANCE for first, second in pairs
            )
        if not self._is_repeatable:
            return {}
        by_index = {str(index): output for index, output in enumerate(outputs)}
        return by_index | {"tolerance": np.array(self._tolerance)}

    def _run(self, forward: _Forward) -> list[np.ndarray]:
        outputs = forward(_synthetic_batch(self._spec))
        return [np.nan_to_num(output.numpy(), posinf=0, neginf=0) for output in outputs]


def _synthetic_batch(spec: Batch) -> Batch:
    """Values that nearly any model takes. Stored checkpoints depend on them."""
    generator = np.random.RandomState(0)  # NumPy promises never to change this generator.

    def synthetic_feature(feature_spec: tf.TensorSpec) -> tf.Tensor:
        dtype = feature_spec.dtype
        values = generator.uniform(0.05, 0.95, [_EXAMPLES, *feature_spec.shape[1:]])
        if not (dtype.is_floating or dtype.is_complex):
            limit = 256 if dtype == tf.uint8 else 2  # Pixels, or ids that any embedding has.
            values = (values * limit).astype(int)
        return tf.cast(values, dtype)

    features = tf.nest.map_structure(synthetic_feature, spec.features)
    tags = tf.range(_EXAMPLES, dtype=tf.int64)
    seeds = tf.reshape(tf.range(2 * _EXAMPLES), [_EXAMPLES, 2])
    return Batch(features, (), tags, seeds)


def _subsample(output: tf.Tensor) -> tf.Tensor:
    row_count = _EXAMPLES if output.shape[:1] == [_EXAMPLES] else 1
    rows = tf.reshape(output, [row_count, -1])
    # The stride is odd, so that it meets every channel.
    stride = 2 * ((rows.shape[1] or 0) // (2 * _VALUES_PER_EXAMPLE)) + 1
    return tf.cast(rows[:, ::stride], tf.float32)


def _relative_difference(first: np.ndarray | None, second: np.ndarray | None) -> float:
    """The median over the rows. Rounding may tip a hard choice in one, but an edit changes all."""
    if first is None or second is None or first.shape != second.shape:
        return 1.0
    first = first.astype(float)
    second = second.astype(float)
    row_norm = max(np.linalg.norm(first), np.linalg.norm(second)) / np.sqrt(len(first))
    return float(np.median(np.linalg.norm(first - second, axis=1)) / max(row_norm, 1e-3))
