"""What the tasks of a cluster do in the tests of roles and of waiting. See `two_workers`."""

import itertools
import os
import signal
import time

import tensorflow as tf

import trainer
from data_io.storage import files
from tests.samples import Regress
from tests.two_workers import DATA, SETTINGS
from trainer.cluster import joining, roles, workers
from trainer.cluster.gpus import allocation


def training(index, folder, deadline=None):
    if deadline:
        os.environ["LOCKSTEP_DEADLINE_SECONDS"] = str(deadline)
    outcome = trainer.train(Regress(), DATA, folder, SETTINGS)
    print("Outcome:", outcome.step, f"{outcome.metrics['loss']:.5f}", flush=True)


def behind_a_proxy(index, folder):
    os.environ.pop("no_proxy", None)
    os.environ.pop("no_grpc_proxy", None)
    os.environ["https_proxy"] = "http://127.0.0.1:9"
    training(index, folder, deadline=20)


def stalling(index, folder, split):
    calls = itertools.count()

    def read(features):
        time.sleep(3600 * (index == 1 and next(calls) > 2))
        return features

    class Stalling(Regress):
        def input_fn(self, context, plan):
            def stall(batch):
                features = tf.numpy_function(read, [batch.features], tf.float32)
                return batch._replace(features=tf.ensure_shape(features, batch.features.shape))

            batches = super().input_fn(context, plan)
            is_the_runs = context.num_input_pipelines > 1
            return batches.map(stall) if plan.split == split and is_the_runs else batches

    trainer.connect(trainer.Hardware())
    os.environ["LOCKSTEP_DEADLINE_SECONDS"] = "8"
    trainer.train(Stalling(), DATA, folder, SETTINGS, eval_data=DATA)


def signalled_while_building(index, folder):
    class Signalled(Regress):
        def build_model(self):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)

    trainer.train(Signalled(), DATA, folder, SETTINGS)


def with_gpus(index, folder, uuids_by_worker):
    uuids = uuids_by_worker[index]
    allocation.visible_uuids = lambda: uuids
    joining.join(roles.workers_from_tf_config(), len(uuids))


def on_slow_nfs(index, folder, seconds_absent):
    exists, began = files.exists, []

    def exists_after_a_while(path):
        if index and files.PARTIAL in path:
            began.append(time.monotonic())
            return began[-1] - began[0] > seconds_absent
        return exists(path)

    files.exists, workers._SECONDS_TO_APPEAR = exists_after_a_while, 4
    training(index, folder)
