"""Jobs on two real workers. They are forked from a process that has only imported TensorFlow."""

import dataclasses
import itertools
import json
import multiprocessing
import os
import pathlib
import signal
import time
import traceback

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import trainer
from tests.samples import Regress, line_data, sequential
from trainer.cluster.launcher import free_ports
from trainer.engine.saving import Saver
from trainer.errors import RunFailed

_HANG_SECONDS = 900  # The slowest job, 200 bitwise steps of RetinaNet, takes minutes.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["trainer", "trainer.jobs.train.training", __name__])
DATA = line_data(48)
SGD = trainer.Optimization("sgd", 0.05, "constant", warmup=0, momentum=0.0)
SETTINGS = trainer.Settings(12, global_batch_size=8, steps_per_loop=2, optimization=SGD)


def run(scenario, folder, *arguments):
    """Calls `scenario(index, folder, ...)` on each. Returns their statuses and their logs."""
    cluster = cluster_of(worker=2)
    return finish([Member(cluster, "worker", n, scenario, folder, *arguments) for n in range(2)])


def cluster_of(**counts):
    addresses = (f"127.0.0.1:{port}" for port in free_ports(sum(counts.values())))
    return {task_type: list(itertools.islice(addresses, n)) for task_type, n in counts.items()}


class Member:
    """One task of a cluster, which starts at once to call `scenario(index, folder, ...)`."""

    def __init__(self, cluster, task_type, index, scenario, folder, *arguments):
        self._log = pathlib.Path(f"{folder}.{task_type}.{index}.log")
        self._log.write_text("")
        config = {"cluster": cluster, "task": {"type": task_type, "index": index}}
        arguments = (scenario, config, self._log, index, str(folder), *arguments)
        self.process = _FORKS.Process(target=_work, args=arguments)
        self.process.start()

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, text):
        while text not in self.log:
            assert self.process.is_alive() or text in self.log, self.log
            time.sleep(0.05)


def finish(members):
    """Returns their statuses and their logs."""
    try:
        for member in members:
            member.process.join(_HANG_SECONDS)
    finally:
        for member in members:
            member.process.kill()
            member.process.join()
    return [member.process.exitcode for member in members], [member.log for member in members]


def run_alone(scenario, *arguments):
    """Calls `scenario(...)` in one process, outside any cluster. Returns its status."""
    process = _FORKS.Process(target=scenario, args=arguments)
    try:
        process.start()
        process.join(_HANG_SECONDS)
    finally:
        process.kill()
        process.join()
    return process.exitcode


def _work(scenario, config, log, *arguments):
    os.environ["TF_CONFIG"] = json.dumps(config)
    os.dup2(os.open(log, os.O_WRONLY), 2)
    os.dup2(2, 1)
    status = 0
    try:
        scenario(*arguments)
    except (trainer.UserError, RunFailed) as error:
        os.write(2, error.message.encode())
        status = 2 if isinstance(error, trainer.UserError) else 1
    except Exception:
        os.write(2, traceback.format_exc().encode())
        status = 1
    os._exit(status)


class FromFiles(Regress):
    """As most teams' own input is. Its validation data is not sharded."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def input_fn(self, context, plan):
        files = tf.data.Dataset.list_files(f"{self.folder}/*.csv", shuffle=plan.training)
        if plan.training:
            files = files.shard(context.num_input_pipelines, context.input_pipeline_id)
        lines = files.interleave(tf.data.TextLineDataset, num_parallel_calls=tf.data.AUTOTUNE)
        rows = lines.map(lambda line: tf.strings.to_number(tf.strings.split(line, ",")))
        pairs = rows.map(lambda row: (tf.ensure_shape(row[:3], [3]), row[3]))
        if plan.training:
            pairs = pairs.shuffle(10).map(lambda x, y: (x + tf.random.normal([3]) / 9, y), 2)
        return pairs.batch(plan.batch_size)


def from_files(index, folder, files, killed_at=None):
    def save_or_die(saver, progress, snapshot=None, save=Saver.save):
        saver.wait()
        saver.cluster.exchange([0])  # Both have written the checkpoint before.
        if progress.step == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        save(saver, progress, snapshot)

    Saver.save = save_or_die  # A hook would run on the chief alone.
    trainer.train(FromFiles(files), None, folder, dataclasses.replace(SETTINGS, checkpoint_every=4))


def with_state_of_every_kind(folder, killed_at=None):
    """Dropout, batch statistics, Adam's moments and averages, saved in the middle of epochs."""

    def kill(event):
        if event.kind == "loop" and event.step == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def make_model():
        layers = tf_keras.layers
        hidden = [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.3)]
        return sequential(*hidden, layers.Dense(1))

    adam = trainer.Optimization("adamw", 0.05, ema_decay=0.9)
    settings = dataclasses.replace(SETTINGS, checkpoint_every=4, optimization=adam)
    trainer.train(Regress(make_model), DATA, folder, settings, hooks=[kill])


def losing_the_chief(index, folder):
    def kill(event):  # Hooks run on the chief alone.
        os.kill(os.getpid(), signal.SIGKILL)

    trainer.train(Regress(), DATA, folder, SETTINGS, hooks=[kill])


def with_own_starts(index, folder):
    class Fitted(Regress):
        def fit(self, source):
            return {"scale": 1 + index}

        def preprocess(self, example, seed):
            return example["x"] * self.fitted["scale"], example["y"]

        def initialize(self, model):
            model.set_weights([np.full((3, 1), 5.0 * index), np.zeros(1)])

    trainer.train(Fitted(), DATA, folder, SETTINGS)


def with_uneven_slices(index, folder):
    class Bag(keras.Layer):
        def build(self, shape):
            self.table = self.add_weight(shape=(70_000, 1))

        def call(self, ids):
            real = tf.where(ids > 0)
            rows = tf.gather(self.table, tf.gather_nd(ids, real))
            return tf.math.unsorted_segment_sum(rows, real[:, 0], tf.shape(ids)[0])

    ids = np.random.default_rng(0).integers(-9, 9, (48, 6)).clip(0)
    task = Regress(lambda: keras.Sequential([keras.Input([6], dtype="int64"), Bag()]))
    trainer.train(task, DATA | {"x": ids}, folder, SETTINGS)


def differing(index, folder, what):
    class Task(Regress):
        def preprocess(self, example, seed):
            return example["x"] / (255 if index and what == "preprocess" else 1), example["y"]

        def build_model(self):
            extra = [keras.layers.Dense(4)] if index and what == "model" else []
            return keras.Sequential([keras.Input([3]), *extra, keras.layers.Dense(1)])

    changes = {
        "rate": {"optimization": dataclasses.replace(SGD, learning_rate=0.2)},
        "length": {"train_steps": 20},
        "loop": {"steps_per_loop": 3},
    }
    settings = dataclasses.replace(SETTINGS, **changes.get(what, {})) if index else SETTINGS
    validation = line_data(20 + (index and what == "validation"))
    trainer.train(Task(), DATA, folder, settings, eval_data=validation)


def failing(index, folder, when):
    def checked(x, tag):
        tf.debugging.assert_less(tag, tf.constant(60, tf.int64), "The disk of worker 1 is gone")
        return x

    class Task(Regress):
        def check(self, source):
            if index and when == "starting":
                raise trainer.UserError("The disk of worker 1 is gone.")

        def input_fn(self, context, plan):
            batches = super().input_fn(context, plan)
            if not (index and plan.training):
                return batches
            return batches.map(lambda x: x._replace(features=checked(x.features, x.tags[0])))

    trainer.train(Task(), DATA, folder, SETTINGS)
