"""The workers of an `srun` step, from Slurm's variables.

TensorFlow's SlurmClusterResolver is no use here: it renumbers the GPUs that Slurm allocated, fails
when each task has its own, and sorts the host n10 before n9.
"""

import dataclasses
import itertools
import os
import re

from data_io.base.errors import UserError
from trainer.cluster import gpus

_FIRST_PORT, _PORT_BLOCKS, _PORTS_A_BLOCK = 20000, 600, 16


@dataclasses.dataclass(frozen=True)
class Step:
    addresses: list[str]  # Of every task, node by node.
    index: int  # This task's place among them.
    gpus: list[str]  # This task's own.


def current_step(use_gpus: bool = True) -> Step | None:
    """None unless this is one of several tasks that `srun` started."""
    try:
        return _read_step(use_gpus) if _number("STEP_NUM_TASKS", 1) > 1 else None
    except (LookupError, ValueError) as error:
        raise UserError(
            f"Slurm's variables do not describe a step ({error!r}). Start the workers with srun, "
            "or set TF_CONFIG on each."
        ) from error


def _read_step(use_gpus: bool) -> Step:
    hosts = expand_hosts(os.environ["SLURM_STEP_NODELIST"])
    counts = _expand_counts(os.environ["SLURM_STEP_TASKS_PER_NODE"])
    places = [(node, nth) for node, count in enumerate(counts) for nth in range(count)]
    # Ranks go round the nodes under --distribution=cyclic, so the place is the better guide.
    node, nth = places[int(os.environ["SLURM_PROCID"])]
    if {"SLURM_NODEID", "SLURM_LOCALID"} <= os.environ.keys():
        node, nth = _number("NODEID"), _number("LOCALID")
    # Jobs and steps that share a node must not share ports.
    block = (_number("JOB_ID") + 97 * _number("STEP_ID")) % _PORT_BLOCKS
    port = _FIRST_PORT + block * _PORTS_A_BLOCK
    addresses = [f"{hosts[other]}:{port + offset}" for other, offset in places]
    own_gpus = _own_gpus(nth, counts[node]) if use_gpus else []
    return Step(addresses, places.index((node, nth)), own_gpus)


def _own_gpus(nth: int, tasks_here: int) -> list[str]:
    visible = gpus.visible()
    if _slurm_has_dealt(len(visible)):
        return visible
    fix = "Ask for --gpus-per-task=1, or start fewer tasks on each node."
    return gpus.deal(visible, tasks_here, fix)[nth]


def _slurm_has_dealt(visible: int) -> bool:
    """Whether the GPUs that this task sees are its own, and not all of the node's."""
    if per_task := os.environ.get("SLURM_GPUS_PER_TASK"):
        return visible <= int(per_task.rpartition(":")[2])  # As in a100:2.
    requests = (os.environ.get(f"SLURM_{name}", "") for name in ("GPU_BIND", "TRES_BIND"))
    if any(binding and not binding.endswith("none") for binding in requests):
        return True
    return visible < _number("GPUS_ON_NODE")


def expand_hosts(hostlist: str) -> list[str]:
    """'n[9-10],r[1-2]x07' is n9, n10, r1x07 and r2x07, in that order."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[.*?\])+", hostlist):
        pieces = re.split(r"\[(.*?)\]", pattern)  # Plain text and ranges, in turn.
        choices = [
            _expand_ranges(piece) if nth % 2 else [piece] for nth, piece in enumerate(pieces)
        ]
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _expand_ranges(ranges: str) -> list[str]:
    numbers: list[str] = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        numbers += (str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1))
    return numbers


def _expand_counts(text: str) -> list[int]:
    """'4(x2),1' is 4, 4 and 1."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, nodes in groups for _ in range(int(nodes or 1))]


def _number(name: str, default: int = 0) -> int:
    return int(os.environ.get(f"SLURM_{name}", default))
