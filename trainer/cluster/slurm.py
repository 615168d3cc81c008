"""Finding the workers of an `srun` step from Slurm's environment variables.

TensorFlow's SlurmClusterResolver is no use here: it renumbers the GPUs that Slurm allocated, fails
when each task has its own, and sorts the host n10 before n9.
"""

import dataclasses
import itertools
import os
import re
from typing import NamedTuple

from data_io.base.errors import UserError
from trainer.cluster.gpus import allocation

# Jobs and steps that share a node must not share ports, so each takes a block by its ids.
_FIRST_PORT = 20000
_PORT_BLOCKS = 600
_PORTS_PER_BLOCK = 16
_BLOCKS_BETWEEN_STEPS = 97


@dataclasses.dataclass(frozen=True)
class JobStep:
    """The tasks that one `srun` started, as this task sees them."""

    addresses: list[str]  # Of every task, node by node.
    index: int  # This task's place among the addresses.
    gpus: list[str]  # This task's GPUs.


class _Slot(NamedTuple):
    node: int
    local_id: int  # The task's number on its node.


def current_step(use_gpus: bool = True) -> JobStep | None:
    """Returns this process's step, or None unless it is one of several tasks that `srun` started.

    Raises:
        UserError: If Slurm's variables are incomplete, or tasks would have to share a GPU.
    """
    try:
        if _int_variable("SLURM_STEP_NUM_TASKS", default=1) <= 1:
            return None
        return _read_step(use_gpus)
    except (LookupError, ValueError) as error:
        raise UserError(
            f"Slurm's variables do not describe a step ({error!r}). Start the workers with srun, "
            "or set TF_CONFIG on each."
        ) from error


def _read_step(use_gpus: bool) -> JobStep:
    hosts = expand_hosts(os.environ["SLURM_STEP_NODELIST"])
    tasks_per_node = _expand_counts(os.environ["SLURM_STEP_TASKS_PER_NODE"])
    slots = [
        _Slot(node, local_id)
        for node, tasks in enumerate(tasks_per_node)
        for local_id in range(tasks)
    ]
    this_slot = slots[int(os.environ["SLURM_PROCID"])]
    # Ranks go round the nodes under --distribution=cyclic, so these ids are the better guide.
    if "SLURM_NODEID" in os.environ and "SLURM_LOCALID" in os.environ:
        this_slot = _Slot(_int_variable("SLURM_NODEID"), _int_variable("SLURM_LOCALID"))
    first_port = _first_port_of_step()
    addresses = [f"{hosts[slot.node]}:{first_port + slot.local_id}" for slot in slots]
    task_gpus = _task_gpus(this_slot.local_id, tasks_per_node[this_slot.node]) if use_gpus else []
    return JobStep(addresses, slots.index(this_slot), task_gpus)


def _first_port_of_step() -> int:
    block = _int_variable("SLURM_JOB_ID") + _BLOCKS_BETWEEN_STEPS * _int_variable("SLURM_STEP_ID")
    return _FIRST_PORT + (block % _PORT_BLOCKS) * _PORTS_PER_BLOCK


def _task_gpus(local_id: int, tasks_on_node: int) -> list[str]:
    visible = allocation.visible()
    if _slurm_has_divided_gpus(len(visible)):
        return visible
    fix = "Ask for more with --gpus-per-node, or start fewer tasks on each node."
    return allocation.divide(visible, tasks_on_node, fix)[local_id]


def _slurm_has_divided_gpus(visible_count: int) -> bool:
    """Returns whether the GPUs that this task sees are its alone, and not all of the node's."""
    if per_task := os.environ.get("SLURM_GPUS_PER_TASK"):
        return visible_count <= int(per_task.rpartition(":")[2])  # As in "2" or "a100:2".
    bindings = (os.environ.get("SLURM_GPU_BIND"), os.environ.get("SLURM_TRES_BIND"))
    if any(binding and not binding.endswith("none") for binding in bindings):
        return True
    return visible_count < _int_variable("SLURM_GPUS_ON_NODE")


def expand_hosts(hostlist: str) -> list[str]:
    """Expands a Slurm host list: 'n[9-10],r[1-2]x07' gives n9, n10, r1x07 and r2x07."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[.*?\])+", hostlist):
        pieces = re.split(r"\[(.*?)\]", pattern)  # Plain text and ranges alternate.
        choices = [
            _expand_ranges(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)
        ]
        hosts += ["".join(choice) for choice in itertools.product(*choices)]
    return hosts


def _expand_ranges(ranges: str) -> list[str]:
    """Expands '08-10,12' to 08, 09, 10 and 12."""
    numbers: list[str] = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        for number in range(int(first), int(last or first) + 1):
            numbers.append(str(number).zfill(len(first)))
    return numbers


def _expand_counts(text: str) -> list[int]:
    """Expands '4(x2),1' to 4, 4 and 1."""
    counts: list[int] = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", text):
        counts += [int(count)] * int(repeats or 1)
    return counts


def _int_variable(name: str, default: int = 0) -> int:
    return int(os.environ.get(name, default))
