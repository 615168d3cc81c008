"""Measures compiled Keras models under Lockstep, beside `fit`, PyTorch and a plain Orbit loop."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from typing import Any

import orbit
import tensorflow as tf

import tasks
from benchmarks.harness import compare, lockstep_over_others, peer_process
from benchmarks.keras_models import PROBLEMS, Problem
from benchmarks.turns import Contender, function_contender, trainer_contender
from benchmarks.workspace import Workspace
from data_io.sources.arrays.source import ArraySource
from trainer import Hardware, Settings
from trainer.cluster import strategy
from trainer.cluster.coordination import Cluster
from trainer.cluster.launcher import free_ports
from trainer.jobs.setup.assembly import assemble
from trainer.jobs.setup.sources import Sources

_KERAS_PEER = "benchmarks.keras_models"


def small_models(workspace: Workspace) -> None:
    """Compares an MLP, a transformer and a CNN, from arrays in memory, with every peer."""
    with contextlib.ExitStack() as stack:
        on_tensorflow = stack.enter_context(peer_process(_KERAS_PEER))
        if workspace.jax_python:
            jax_peer = peer_process(_KERAS_PEER, python=workspace.jax_python, KERAS_BACKEND="jax")
            on_jax = stack.enter_context(jax_peer)
        if workspace.torch_python:
            torch_peer = peer_process("benchmarks.torch_models", python=workspace.torch_python)
            in_torch = stack.enter_context(torch_peer)
        for name in ("mlp", "transformer", "cnn"):
            problem = PROBLEMS[name]
            contenders = {
                "Lockstep": _lockstep_contender(problem, strategy.single_replica()),
                "Keras on TensorFlow": on_tensorflow(f"{name} 32 graph"),
            }
            if name != "cnn":  # On a CPU, XLA's convolutions are several times as slow.
                contenders["Keras on TensorFlow, with XLA"] = on_tensorflow(f"{name} 32 xla")
            if workspace.jax_python:
                contenders["Keras on JAX"] = on_jax(f"{name} 1 xla")
            if workspace.jax_python and name == "mlp":
                contenders["Keras on JAX, 32 steps at once"] = on_jax(f"{name} 32 xla")
            if workspace.torch_python:
                contenders["PyTorch"] = in_torch(f"{name} {problem.batch_size} {problem.steps}")
            if name == "mlp":
                contenders["Its matrix products alone"] = _products_contender(problem)
            compare(name, contenders, lockstep_over_others(contenders), workspace.rounds)


def embedding(workspace: Workspace) -> None:
    """Compares a large embedding with Keras `fit`, for Keras's Adam and SGD."""
    for name in ("embedding_adam", "embedding_sgd"):
        with peer_process(_KERAS_PEER) as fit:
            contenders = {
                "Lockstep": _lockstep_contender(PROBLEMS[name], strategy.single_replica()),
                "Keras fit": fit(f"{name} 16 graph"),
                "Keras fit, with XLA": fit(f"{name} 16 xla"),
            }
            compare(name, contenders, lockstep_over_others(contenders), workspace.rounds)


def two_workers(workspace: Workspace) -> None:
    """Compares two workers on loopback with a plain Orbit loop under the same strategy."""
    addresses = [f"127.0.0.1:{port}" for port in free_ports(2)]
    workers = []
    for index in range(2):
        config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
        command = [sys.executable, "-m", __name__, str(workspace.rounds)]
        environment = {**os.environ, "TF_CONFIG": json.dumps(config)}
        output = subprocess.DEVNULL if index else None
        workers.append(subprocess.Popen(command, env=environment, stdout=output))
    if any([worker.wait() for worker in workers]):  # noqa: C419
        raise RuntimeError("A worker failed.")


def _be_a_worker(rounds: int) -> None:
    cluster = strategy.connect(Hardware(cpu_replicas=1))
    with cluster.coordinating():
        for name in ("mlp", "transformer"):
            problem = PROBLEMS[name]._replace(steps=PROBLEMS[name].steps // 3)
            plain = _PlainTrainer(problem, cluster.strategy)
            contenders = {
                "Lockstep": _lockstep_contender(problem, cluster),
                "A plain Orbit loop": trainer_contender(plain, problem.steps, problem.batch_size),
            }
            compare(f"{name}, on two workers", contenders, lockstep_over_others(contenders), rounds)
    cluster.barrier()
    sys.stdout.flush()
    os._exit(0)  # A normal exit would wait for TensorFlow's threads.


class _PlainTrainer(orbit.StandardTrainer):
    def __init__(self, problem: Problem, distribution: tf.distribute.Strategy) -> None:
        def batches(context: tf.distribute.InputContext) -> tf.data.Dataset:
            size = context.get_per_replica_batch_size(problem.batch_size)
            rows = tf.data.Dataset.from_tensor_slices(problem.data())
            return rows.batch(size, drop_remainder=True).repeat().prefetch(tf.data.AUTOTUNE)

        super().__init__(distribution.distribute_datasets_from_function(batches))
        self._strategy = distribution
        self._batch_size = problem.batch_size
        with distribution.scope():
            self._model = problem.build()
            self._optimizer = problem.optimizer()
            self._optimizer.build(self._model.trainable_variables)

    def train_step(self, iterator: Any) -> None:
        def step(inputs: tf.Tensor, targets: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                errors = self._model(inputs, training=True) - targets
                loss = tf.reduce_sum(tf.square(errors)) / self._batch_size
            weights = self._model.trainable_variables
            self._optimizer.apply(tape.gradient(loss, weights), weights)

        self._strategy.run(step, next(iterator))


def _lockstep_contender(problem: Problem, cluster: Cluster) -> Contender:
    inputs, targets = problem.data()
    sources = Sources(ArraySource.from_memory({"x": inputs, "y": targets}))
    settings = Settings(train_steps=10**6, global_batch_size=problem.batch_size)
    job = assemble(tasks.from_keras(problem.compiled), sources, settings, cluster)
    return trainer_contender(job.trainer(), problem.steps, problem.batch_size)


def _products_contender(problem: Problem) -> Contender:
    """A step of the MLP has five products of 256 by 256: two forward, and three backward."""
    matrix = tf.random.uniform([256, 256], 0, 1 / 128)

    def five_products(x: tf.Tensor) -> list[tf.Tensor]:
        return [functools.reduce(tf.matmul, [x] + [matrix] * 5)]

    @tf.function(jit_compile=True)
    def all_steps(x: tf.Tensor) -> tf.Tensor:
        return tf.while_loop(lambda _: True, five_products, [x], maximum_iterations=problem.steps)

    return function_contender(lambda: all_steps(matrix), problem.steps * problem.batch_size)


if __name__ == "__main__":
    _be_a_worker(int(sys.argv[1]))
