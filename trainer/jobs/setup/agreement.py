"""Workers are one job. They take their weights from the chief, and must agree on all else."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from data_io.base import text
from data_io.base.errors import UserError, abridged
from trainer.cluster import workers
from trainer.cluster.strategy import Cluster
from trainer.engine.state import TrainState
from trainer.jobs.setup.assembly import Assembly
from trainer.settings import Settings
from trainer.store import fingerprints
from trainer.store.changes import changes
from trainer.store.fingerprints import Behaviour
from trainer.store.record import RunRecord

_DIFFERENCES_SHOWN = 8
# These may suit each machine. The data and the weights that the paths lead to are compared.
_OWN_SETTINGS = ("input", "data", "init_from", "memory_budget")
_MACROS = {"train_steps", "epochs", "global_batch_size", "microbatch_size", "seed"}
_MACROS |= {"steps_per_loop", "checkpoint_every", "eval_every"}


def require_same_job(
    cluster: Cluster, settings: Settings, identity: Mapping[str, Any], validation: object
) -> None:
    """Before the model is built."""
    shared = {
        name.upper() if name in _MACROS else name: value
        for name, value in settings.to_json().items()
        if name not in _OWN_SETTINGS
    }
    job = {**shared, **identity, "validation": validation, "service": settings.input.service}
    _require_equal_to_chief(cluster, job, _differences)


def require_same_run(
    cluster: Cluster, parts: Assembly, run: RunRecord, behaviour: Behaviour, step: int
) -> None:
    """Before the first step. A new run also takes the chief's starting weights here."""
    if cluster.workers == 1:
        return
    steps = cluster.exchange([step])[:, 0]
    if (steps != step).any():
        raise UserError(
            f"The workers found different checkpoints (steps {abridged(steps)}). "
            "Put model_dir on storage that they all share."
        )
    network = parts.state.network
    built = {
        **parts.model_info.identity,
        "variable": {name: list(x.shape) for name, x in parts.state.variables().items()},
        "trainable variables": list(network.trainable),
        "TRAIN_STEPS": run.total_steps,
        "monitor": str(run.monitor),
    }
    _require_equal_to_chief(cluster, built, _differences)
    _require_equal_to_chief(cluster, behaviour, _differences_in_behaviour)
    if step == 0:
        _take_variables_from_chief(cluster, parts.state)
    proof = {name: values.tolist() for name, values in parts.probe.compute().items()}

    def differences_in_answers(chiefs: Any, own: Any) -> list[str]:
        stored = {name: np.array(values) for name, values in chiefs.items()}
        return ["what the model outputs"] if parts.probe.describe_difference(stored) else []

    _require_equal_to_chief(cluster, proof, differences_in_answers)


def require_same_evaluation(cluster: Cluster, data: object, examples: Behaviour) -> None:
    _require_equal_to_chief(cluster, data, _differences)
    _require_equal_to_chief(cluster, examples, _differences_in_behaviour)


def _require_equal_to_chief(
    cluster: Cluster, own: Any, compare: Callable[[Any, Any], Iterable[str]]
) -> None:
    if cluster.workers == 1:
        return
    own = text.as_json(own)
    differences = list(compare(workers.from_chief(cluster, own), own))[:_DIFFERENCES_SHOWN]
    for role, theirs in workers.from_all(cluster, [cluster.role, differences]):
        if theirs:
            raise UserError(
                f"The job of {role} differs from the chief's in {'; '.join(theirs)}. Give every "
                "worker the same code, settings and data."
            )


def _differences(chiefs: Any, own: Any) -> Iterable[str]:
    return changes(chiefs, own, wording="{} on the chief, {} there")


def _differences_in_behaviour(chiefs: Any, own: Any) -> Iterable[str]:
    return (f"what the task's {name} gives" for name in fingerprints.differing(chiefs, own))


def _take_variables_from_chief(cluster: Cluster, state: TrainState) -> None:
    """Equal seeds make them equal as a rule, so only those that differ are sent."""
    variables, values = state.variables(), state.values()
    digests = [
        int.from_bytes(hashlib.sha256(value.tobytes()).digest()[:7], "big")
        for value in values.values()
    ]
    by_worker = cluster.exchange(digests)
    for (name, value), column in zip(values.items(), by_worker.T, strict=True):
        if (column != column[0]).any():
            chiefs = cluster.broadcast(value.tobytes())
            variables[name].assign(np.frombuffer(chiefs, value.dtype).reshape(value.shape))
    state.network.refresh_constants()
