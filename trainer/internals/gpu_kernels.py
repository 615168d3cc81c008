"""Private names for rehearsing GPUs. The Linux wheel registers its GPU kernels without any GPU."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import kernels

_collective_key_bases = itertools.count(1000, 1000)


class MirroredAsOnGpus(tf.distribute.MirroredStrategy):
    """Its replicas are CPUs that exchange values by collective ops, which is what GPUs do."""

    def __init__(self, devices: Sequence[str]) -> None:
        # Two strategies of one process must not number their collectives alike.
        self._collective_key_base = next(_collective_key_bases)
        super().__init__(devices)


def gpu_kernel(op: tf.Operation) -> Any:
    """Returns the KernelDef with which a GPU would run the op, or None if it has none."""

    def is_met(constraint: Any) -> bool:
        allowed_types = set(constraint.allowed_values.list.type)
        attribute = op.node_def.attr[constraint.name]
        types = {attribute.type} if attribute.type else set(attribute.list.type)
        return not allowed_types or types <= allowed_types

    candidates = (kernel for kernel in _gpu_kernels(op.type) if all(map(is_met, kernel.constraint)))
    return next(candidates, None)


@functools.cache
def _gpu_kernels(op_type: str) -> list[Any]:
    """In order of preference. A kernel for the device type "DEFAULT" serves any accelerator."""
    registered = kernels.get_registered_kernels_for_op(op_type).kernel
    usable = [
        each for each in registered if each.device_type in ("GPU", "DEFAULT") and not each.label
    ]
    return sorted(usable, key=lambda kernel: (kernel.device_type != "GPU", -kernel.priority))
