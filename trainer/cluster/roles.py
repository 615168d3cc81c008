"""The workers of a job, and this process's role among them, as TF_CONFIG gives them."""

import dataclasses
import json
import os
from typing import Any

from data_io.base.errors import UserError

CHIEF = "chief"
WORKER = "worker"
EVALUATOR = "evaluator"
_OLD_NAME_OF_CHIEF = "master"


@dataclasses.dataclass(frozen=True)
class Workers:
    """The processes that train together.

    Attributes:
        addresses: By the type of task, which is "chief" or "worker", each task's HOST:PORT.
        task_type: This process's type.
        task_index: Its place among the tasks of that type.
    """

    addresses: dict[str, list[str]]
    task_type: str
    task_index: int

    @property
    def role(self) -> str:
        """This process's name in messages, such as "worker 1"."""
        return f"{self.task_type} {self.task_index}"

    @property
    def address_by_role(self) -> dict[str, str]:
        """Every worker's address, with the chief's first."""
        return {
            f"{task_type} {index}": address
            for task_type in (CHIEF, WORKER)
            for index, address in enumerate(self.addresses.get(task_type, ()))
        }


def has_tf_config() -> bool:
    return bool(os.environ.get("TF_CONFIG"))


def is_evaluator() -> bool:
    """Whether TF_CONFIG makes this process an evaluator, which takes no part in training."""
    return _read_tf_config()[1] == EVALUATOR


def workers_from_tf_config() -> Workers | None:
    """Returns None if TF_CONFIG has this process work alone, as an evaluator does.

    Raises:
        UserError: If TF_CONFIG cannot be read, or has tasks that Lockstep has no use for.
    """
    addresses, task_type, task_index = _read_tf_config()
    if not addresses or task_type == EVALUATOR:
        return None
    workers = Workers(addresses, task_type, task_index)
    if workers.role not in workers.address_by_role:
        raise _unreadable(f"it has no address for {workers.role}")
    return workers if len(workers.address_by_role) > 1 else None


def _read_tf_config() -> tuple[dict[str, list[str]], str, int]:
    """Returns the addresses of the tasks that train, and this task's type and index."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        cluster = config.get("cluster", {})
        task = config["task"] if cluster else config.get("task", {"type": WORKER})
        task_type = CHIEF if task["type"] == _OLD_NAME_OF_CHIEF else task["type"]
        return _training_addresses(cluster), task_type, int(task.get("index", 0))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _unreadable(repr(error)) from error


def _training_addresses(cluster: dict[str, Any]) -> dict[str, list[str]]:
    for task_type, addresses in cluster.items():
        if addresses and task_type not in (CHIEF, _OLD_NAME_OF_CHIEF, WORKER, EVALUATOR):
            raise UserError(
                f"TF_CONFIG has tasks of the type '{task_type}'. Lockstep's workers exchange "
                "gradients directly, with no parameter servers. Keep only chief (or master), "
                "worker and evaluator."
            )
    chiefs = [*cluster.get(CHIEF, []), *cluster.get(_OLD_NAME_OF_CHIEF, [])]
    by_type = {CHIEF: chiefs, WORKER: list(cluster.get(WORKER, []))}
    for address in [*chiefs, *by_type[WORKER]]:
        if not address.rpartition(":")[2].isdecimal():
            raise _unreadable(f"the address '{address}' is not HOST:PORT")
    if len(chiefs) > 1:
        raise UserError(f"TF_CONFIG has {len(chiefs)} chiefs or masters. Make all but one workers.")
    return {task_type: addresses for task_type, addresses in by_type.items() if addresses}


def _unreadable(cause: str) -> UserError:
    return UserError(
        f"TF_CONFIG does not name this worker in a cluster ({cause}). It should read: "
        '{"cluster": {"worker": ["HOST:PORT", ...]}, "task": {"type": "worker", "index": 0}}'
    )
