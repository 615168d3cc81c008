"""A real `tf.distribute.TPUStrategy`, whose cores are logical CPUs. It contacts nothing.

Its variables are real TPU variables with packed handles, and all that lies outside `strategy.run`
really runs. `strategy.run` traces real TPU programs, which no CPU can run. `replicas_on_cpus`
replaces just that part.
"""

import contextlib
from unittest import mock

import trainer.cluster.strategy  # isort: skip
import pytest
import tensorflow as tf
from tensorflow.python.distribute import mirrored_run
from tensorflow.python.distribute.tpu_strategy import TPUExtended
from tensorflow.python.distribute.values import DistributedVariable
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

from tests.stand_ins import network
from trainer.jobs.check.stand_in_tpu import StandInResolver

CORES_A_HOST = 2


def split_cpu():
    """CPU:0 is the host, and the others its cores. A pod's hosts copy this from the coordinator."""
    devices = [tf.config.LogicalDeviceConfiguration()] * (1 + CORES_A_HOST)
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)


@contextlib.contextmanager
def attached(addresses=()):
    """Makes `--tpu` find this stand-in."""
    network.require_isolation()
    resolvers, resolver = (
        tf.distribute.cluster_resolver,
        StandInResolver(range(1, 1 + CORES_A_HOST), addresses),
    )
    with (
        mock.patch.object(resolvers, "TPUClusterResolver", lambda name: resolver),
        mock.patch.object(tf.tpu.experimental, "initialize_tpu_system", lambda resolver: None),
    ):
        yield


def local_cluster():
    with attached():
        return trainer.cluster.strategy.connect(trainer.cluster.strategy.Hardware(tpu="local"))


def first_program(call):
    """Makes a call that should get as far as a TPU program, and returns the graph that holds it."""
    called, call_flat = [], ConcreteFunction._call_flat

    def recording(traced, *args, **kwargs):
        called.append(traced)
        return call_flat(traced, *args, **kwargs)

    with (
        mock.patch.object(ConcreteFunction, "_call_flat", recording),
        pytest.raises(tf.errors.OpError, match=r"No (OpKernel|registered).* 'TPU"),
    ):
        call()
    return called[-1]


@contextlib.contextmanager
def replicas_on_cpus():
    """Runs the body of `strategy.run` on the cores as CPUs, in the way of MirroredStrategy.

    Within it each core uses its own variable, since only a TPU program can take gradients of
    packed handles. All that lies outside it still goes through those.
    """

    def run(extended, function, args, kwargs, options=None):
        strategy = extended._container_strategy()
        with (
            mock.patch.object(DistributedVariable, "_packed_variable", None),
            mock.patch.object(DistributedVariable, "_use_packed_variable", lambda _: False),
            mock.patch.object(TPUExtended, "_call_for_each_replica", for_each_replica),
            strategy.scope(),
        ):
            return for_each_replica(extended, function, args, kwargs)

    def for_each_replica(extended, function, args, kwargs):
        strategy = extended._container_strategy()
        return mirrored_run.call_for_each_replica(strategy, function, args, kwargs)

    with (
        mock.patch.object(TPUExtended, "tpu_run", run),
        mock.patch.object(
            TPUExtended, "_get_replica_id_in_sync_group", lambda _, n: n, create=True
        ),
    ):
        yield
