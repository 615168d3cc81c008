"""The checkpoints of a sharded optimizer open on any topology."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import trainer
from tests import samples, two_workers
from tests.samples import Regress, line_data
from trainer import Optimization
from trainer.engine.optim import sharding
from trainer.store import bundles
from trainer.store.checkpoints import Checkpoints

DATA = line_data(32)


def uneven_model(library=tf_keras):
    """Two replicas cut its kernels along the second axis, with padding, and along the first."""

    class Gain(library.layers.Layer):
        def build(self, shape):
            self.gain = self.add_weight(name="gain", shape=(), initializer="ones")

        def call(self, inputs):
            return inputs * self.gain

    layers = library.layers
    bounded = layers.Dense(1, kernel_constraint=library.constraints.MinMaxNorm(0, 0.5, 0.5))
    hidden = [layers.Dense(units, "tanh") for units in (4, 5, 3)]
    return library.Sequential([library.Input([3]), *hidden, Gain(), bounded])


def named(optimizer, **more):
    return Optimization(optimizer, 0.05, weight_decay=0.1, clip_norm=0.3, ema_decay=0.5, **more)


def train_to(index, folder, steps, is_sharded):
    bundles.PIECE_BYTES = 64  # So that tensors are cut, and there are many pieces.
    if is_sharded:  # Only in the workers.
        sharding._MIN_BYTES_SENT_ALONE = 50  # So that the kernels are exchanged as large ones are.
    optimization = named("adamw", schedule="constant", warmup=0)
    settings = trainer.Settings(
        steps, global_batch_size=8, steps_per_loop=2, eval_every=2, checkpoint_every=4
    )
    settings = dataclasses.replace(settings, optimization=optimization, shard_optimizer=is_sharded)

    def log_a_weight(event):
        event.log("weight", float(event.model.weights[0][0, 0]))

    hooks = [] if index else [trainer.After("loop", log_a_weight)]
    trainer.train(Regress(uneven_model), DATA, folder, settings, hooks=hooks)


def test_a_run_moves_between_sharded_workers_and_one_process(tmp_path, monkeypatch):
    monkeypatch.setattr(bundles, "PIECE_BYTES", bundles.PIECE_BYTES)
    moved, plain = tmp_path / "moved", tmp_path / "plain"
    train_to(0, moved, 4, False)
    statuses, printed = two_workers.run(train_to, moved, 12, True)
    assert statuses == [0, 0], printed
    train_to(0, moved, 14, False)
    train_to(0, plain, 14, False)

    for split in ("train", "validation", "hooks"):
        name = "weight" if split == "hooks" else "loss"
        actual, expected = ([x[name] for x in samples.logged(run, split)] for run in (moved, plain))
        assert actual == pytest.approx(expected, rel=1e-4)
    stored = tf.train.load_checkpoint(Checkpoints(str(moved)).path(12))
    for name, expected in Checkpoints(str(plain)).read(12).values.items():
        np.testing.assert_allclose(stored.get_tensor(name), expected, rtol=1e-3, atol=1e-6)
    steps_with_files = {path.name.split(".")[0] for path in moved.glob("checkpoints/ckpt-*")}
    assert steps_with_files == {f"ckpt-{step}" for step in Checkpoints(str(moved)).steps()}
