"""Rebuilding the task and the model of a stored run, to evaluate or export its checkpoints."""

import dataclasses

from data_io.pipeline import Batch
from data_io.sources.source import Source
from tasks.base import Task, has_own_input
from trainer.cluster.coordination import Cluster
from trainer.jobs.setup.behaviour import fingerprint_task
from trainer.jobs.setup.model_setup import restore_model_setup
from trainer.jobs.setup.sources import Sources
from trainer.jobs.setup.task_setup import prepare_task
from trainer.model import model_info, tracing
from trainer.model.building import build_model
from trainer.model.network import Network, trace_network
from trainer.model.reference_outputs import ModelProbe
from trainer.store import record
from trainer.store.checkpoints import Checkpoint
from trainer.store.fingerprints import Behaviour
from trainer.store.record import Features, RunRecord


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A stored run's task and model, in float32."""

    task: Task
    run: RunRecord
    network: Network
    spec: Batch
    probe: ModelProbe

    def load(self, checkpoint: Checkpoint) -> None:
        """Loads the weights, and refuses a model that gives other outputs with them than it did."""
        checkpoint.load_into(self.network)
        self.probe.verify(checkpoint.reference_outputs, checkpoint.path)

    def behaviour(self, validation: Source | None) -> Behaviour:
        """Fingerprints the task as it is now, unless the run stored nothing to compare with."""
        if not self.run.history[-1].behaviour:
            return {}
        return fingerprint_task(self.task, self.network, self.spec, self.probe, validation)


def rebuild_model(task: Task, folder: str, run: RunRecord, cluster: Cluster) -> StoredModel:
    """Builds a run's model with new weights. It needs none of the run's data.

    Args:
        task: It gets the run's schema and fitted values here.
        folder: The run's folder, for messages.
        run: The run's record.
        cluster: The model is built under its strategy.

    Raises:
        UserError: If the task or its model is not the one that the run was trained with.
    """
    strategy = cluster.strategy
    prepare_task(task, Sources(), run)
    record.require_same(folder, run.identity, model_info.task_identity(task))
    spec = _batch_spec(task, run)
    built = build_model(
        task,
        spec,
        strategy,
        seed=run.settings["seed"],
        virtual_batch_size=run.settings["virtual_batch_size"],
        is_bitwise=run.settings["bitwise"],
        rules=run.rules,
    )
    restore_model_setup(built, run)
    network = trace_network(task, built, spec, strategy)
    record.require_same(folder, run.identity, network.info.identity)
    return StoredModel(
        task, run, network, spec, ModelProbe(network, spec, strategy, cluster.device)
    )


def _batch_spec(task: Task, run: RunRecord) -> Batch:
    """The spec that `preprocess` now gives, where that is the model's. Otherwise the stored one."""
    stored_pair = [tracing.spec_from_json(run.identity[name]) for name in ("features", "targets")]
    stored_spec = tracing.batch_spec(task, stored_pair, batched=True)
    if origin_of_features(task, run) is not Features.PREPROCESSED:
        return stored_spec
    spec = tracing.preprocessed_spec(task)
    if has_own_input(task) and tracing.spec_to_json(spec.targets) != run.identity["targets"]:
        # The task's `input_fn` changes the targets, as MixUp does.
        return spec._replace(targets=stored_spec.targets)
    return spec


def origin_of_features(task: Task, run: RunRecord) -> Features:
    """Where the run's evaluated features come from.

    If the record does not say, any `input_fn` of the task's counts as a dataset of its own.
    """
    if run.features is not Features.UNKNOWN:
        return run.features
    return Features.OWN if has_own_input(task) else Features.PREPROCESSED
