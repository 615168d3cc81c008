"""A real TPUStrategy whose cores are CPUs. It can trace a TPU program, and contacts nothing."""

import types
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from trainer.cluster.coordination import Cluster


class _CoreName(str):
    """A CPU's name that passes the test by which TPUStrategy picks its cores."""

    def __contains__(self, substring: Any) -> bool:
        return substring == "device:TPU:" or super().__contains__(substring)


class StandInResolver(tf.distribute.cluster_resolver.SimpleClusterResolver):
    """Stands in for a TPUClusterResolver."""

    def __init__(self, cpus: Sequence[int], addresses: Sequence[str] = ()) -> None:
        """Describes a pod or a TPU VM.

        Args:
            cpus: The numbers of the logical CPUs that act as each host's cores.
            addresses: The hosts of a pod. Without any, this machine acts as a TPU VM.
        """
        if addresses:
            super().__init__(tf.train.ClusterSpec({"worker": list(addresses)}), master=addresses[0])
            self._hosts = [f"/job:worker/replica:0/task:{task}" for task in range(len(addresses))]
        else:
            super().__init__(tf.train.ClusterSpec({}), master="local")
            self._hosts = ["/job:localhost/replica:0/task:0"]
        self._cpus = cpus

    def get_tpu_system_metadata(self) -> Any:
        cores = [f"{host}/device:CPU:{cpu}" for host in self._hosts for cpu in self._cpus]
        return types.SimpleNamespace(
            num_cores=len(cores),
            num_hosts=len(self._hosts),
            num_of_cores_per_host=len(self._cpus),
            topology=None,
            devices=[types.SimpleNamespace(name=_CoreName(core)) for core in cores],
        )


def stand_in_tpu() -> Cluster:
    """Returns a cluster in which one or two logical CPUs act as a TPU's cores."""
    cores = min(2, len(tf.config.list_logical_devices("CPU")))
    strategy = tf.distribute.TPUStrategy(StandInResolver(range(cores)))
    return Cluster(strategy, f"{cores} stand-ins for TPU cores", "TPU")
