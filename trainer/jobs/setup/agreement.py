"""Workers are one job. They take their weights from the chief, and must agree on all else."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from data_io.base import json_values
from data_io.base.errors import UserError, abridged
from trainer.cluster import workers
from trainer.cluster.coordination import Cluster
from trainer.engine.state import TrainState
from trainer.jobs.setup.assembly import Assembly
from trainer.model.reference_outputs import ModelProbe
from trainer.settings import Settings
from trainer.store import fingerprints
from trainer.store.changes import describe_changes
from trainer.store.fingerprints import Behaviour
from trainer.store.record import RunRecord

_DIFFERENCES_SHOWN = 8
_DIGEST_BYTES = 7  # Workers exchange signed 64-bit integers.
# These may suit each machine. The data and the weights that the paths lead to are compared.
_PER_MACHINE_SETTINGS = ("input", "data", "init_from", "memory_budget")
# Users know these by their gin macros, so messages give them in capitals.
_SETTINGS_WITH_MACROS = {
    "train_steps",
    "epochs",
    "global_batch_size",
    "virtual_batch_size",
    "microbatch_size",
    "seed",
    "steps_per_loop",
    "checkpoint_every",
    "eval_every",
}


def require_same_job(
    cluster: Cluster, settings: Settings, identity: Mapping[str, Any], validation_identity: object
) -> None:
    """Refuses workers whose settings, task or data differ. Call it before the model is built."""
    shared_settings = {
        name.upper() if name in _SETTINGS_WITH_MACROS else name: value
        for name, value in settings.to_json().items()
        if name not in _PER_MACHINE_SETTINGS
    }
    job = {
        **shared_settings,
        **identity,
        "validation": validation_identity,
        "service": settings.input.service,
    }
    _require_equal_to_chief(cluster, job, _value_differences)


def require_same_run(assembly: Assembly, run: RunRecord, behaviour: Behaviour, step: int) -> None:
    """Refuses workers whose checkpoints, models or task code differ.

    Call it before the first step. A new run also takes the chief's initial weights here.
    """
    cluster = assembly.cluster
    if cluster.workers == 1:
        return
    step_by_worker = cluster.exchange([step])[:, 0]
    if (step_by_worker != step).any():
        raise UserError(
            f"The workers found different checkpoints (steps {abridged(step_by_worker)}). "
            "Put model_dir on storage that they all share."
        )

    state = assembly.state
    shapes = {name: list(variable.shape) for name, variable in state.variables().items()}
    shapes |= {name: list(region.whole_shape) for name, region in state.regions.items()}
    description = {
        **assembly.identity,
        "variable": shapes,
        "trainable variables": list(assembly.network.trainable),
        "TRAIN_STEPS": run.total_steps,
        "monitor": str(run.monitor),
    }
    _require_equal_to_chief(cluster, description, _value_differences)
    _require_equal_to_chief(cluster, behaviour, _behaviour_differences)
    if step == 0:
        _take_variables_from_chief(cluster, state)
    _require_same_outputs(cluster, assembly.probe)


def require_same_evaluation(cluster: Cluster, data_identity: object, behaviour: Behaviour) -> None:
    """Refuses workers that would score different examples."""
    _require_equal_to_chief(cluster, data_identity, _value_differences)
    _require_equal_to_chief(cluster, behaviour, _behaviour_differences)


def _require_same_outputs(cluster: Cluster, probe: ModelProbe) -> None:
    def output_differences(on_chief: Any, _: Any) -> list[str]:
        expected = {name: np.array(values) for name, values in on_chief.items()}
        return ["what the model outputs"] if probe.describe_difference(expected) else []

    outputs = {name: values.tolist() for name, values in probe.compute().items()}
    _require_equal_to_chief(cluster, outputs, output_differences)


def _require_equal_to_chief(
    cluster: Cluster, value: Any, list_differences: Callable[[Any, Any], Iterable[str]]
) -> None:
    """If any worker's `value` differs from the chief's, every worker raises the same error."""
    if cluster.workers == 1:
        return
    value = json_values.json_round_trip(value)
    on_chief = workers.from_chief(cluster, value)
    differences_here = list(list_differences(on_chief, value))[:_DIFFERENCES_SHOWN]
    for role, differences in workers.from_all(cluster, [cluster.role, differences_here]):
        if differences:
            raise UserError(
                f"The job of {role} differs from the chief's in {'; '.join(differences)}. Give "
                "every worker the same code, settings and data."
            )


def _value_differences(on_chief: Any, here: Any) -> Iterable[str]:
    return describe_changes(on_chief, here, wording="{} on the chief, {} there")


def _behaviour_differences(on_chief: Behaviour, here: Behaviour) -> Iterable[str]:
    return (
        f"what the task's {name} gives" for name in fingerprints.changed_functions(on_chief, here)
    )


def _take_variables_from_chief(cluster: Cluster, state: TrainState) -> None:
    """Sends only the variables that differ, since equal seeds make them equal as a rule."""
    variables = state.variables()
    values = {name: value for name, value in state.values().items() if name not in state.regions}
    digests_by_worker = cluster.exchange([_digest(value) for value in values.values()])
    for (name, value), digests in zip(values.items(), digests_by_worker.T, strict=True):
        if (digests != digests[0]).any():
            on_chief = np.frombuffer(cluster.broadcast(value.tobytes()), value.dtype)
            variables[name].assign(on_chief.reshape(value.shape))
    state.averages.initialize()
    state.network.refresh_constants()


def _digest(value: np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(value.tobytes()).digest()[:_DIGEST_BYTES], "big")
