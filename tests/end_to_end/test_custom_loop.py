"""Hooks, a Keras 3 optimizer and a whole-batch loss on real workers."""

import itertools
import os
import signal

import pytest

from tests import samples
from trainer.store.checkpoints import Checkpoints

TASK = """
import gin
import keras
import tensorflow as tf
import tf_keras
from tasks import Task, Weighted

class Neighbours(Task):
    whole_batch = True

    def preprocess(self, example, seed):
        return example["x1"], example["y2"]

    def build_model(self):
        return tf_keras.Sequential([tf_keras.Input([4]), tf_keras.layers.Dense(3)])

    def losses(self, targets, outputs):
        entropy = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, 10 * outputs)
        apart = tf.norm(outputs - tf.roll(outputs, 1, 0) + 0.1, axis=1)
        return {"entropy": entropy, "apart": Weighted(apart, targets == tf.roll(targets, 1, 0))}

@gin.configurable
def size(event):
    if event.kind == "evaluation":
        event.log("size", tf.norm(event.model(tf.ones([1, 4]))))
"""
GIN = """
import neighbours
run.task = @Neighbours()
run.hooks = [@ReduceOnPlateau(), @size]
ReduceOnPlateau.factor = 0.7
ReduceOnPlateau.patience = 2
ReduceOnPlateau.min_delta = 0.7
Optimization.optimizer = @keras.optimizers.RMSprop()
RMSprop.learning_rate = 0.003
TRAIN_STEPS = 200
STEPS_PER_LOOP = 10
EVAL_EVERY = 10
CHECKPOINT_EVERY = 10
MICROBATCH_SIZE = 8
"""


@pytest.mark.long
def test_a_plateau_run_killed_on_two_workers_goes_on_alike_on_one(
    arrays, tmp_path, lockstep, start
):
    def series(folder, split, name):
        return {line["step"]: line[name] for line in samples.logged(tmp_path / folder, split)}

    samples.write(tmp_path / "neighbours.py", TASK)
    flags = {"gin_file": samples.write(tmp_path / "job.gin", GIN), "data": arrays}
    launch = ("launch", "--workers=2", "--max_restarts=0", "--", "train")
    job = start(*launch, model_dir=tmp_path / "moved", **flags)
    saved = Checkpoints(str(tmp_path / "moved"))
    fell_at = int(job.finds(r"step (\d+): no gain")[0])
    job.until(lambda: max(saved.steps()) > fell_at)
    for worker in (0, 1):
        os.kill(job.pid_of(f"worker {worker}"), signal.SIGKILL)
    job.process.wait()
    killed_at = saved.steps()[-1]
    for folder in ("moved", "whole"):
        lockstep("train", model_dir=tmp_path / folder, **flags)

    rates = series("whole", "train", "learning_rate")
    falls = [step for step, later in itertools.pairwise(rates) if rates[later] < rates[step]]
    assert falls[0] < killed_at < falls[-1]
    assert series("moved", "train", "learning_rate") == rates
    for split, name in (("train", "loss"), ("validation", "loss"), ("hooks", "size")):
        assert series("moved", split, name) == pytest.approx(series("whole", split, name), rel=1e-3)
