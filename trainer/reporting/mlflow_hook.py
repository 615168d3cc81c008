"""`MLflow`, a hook that keeps one MLflow run in step with one of Lockstep's, through restarts."""

import dataclasses
import importlib.util
import os
import re
import time
from collections.abc import Iterable
from typing import Any

from data_io.base import extras, json_values
from data_io.base.errors import StorageError, UserError
from data_io.storage import ownership
from trainer.engine.hooks.events import END, EVALUATION, FAILURE, KINDS, LOOP, SAVE, START, Event
from trainer.store.metrics import LogLine, read_lines
from trainer.store.record import RunRecord

_RUN_ID_TAG = "lockstep.run_id"
_FOLDER_TAG = "lockstep.model_dir"
_FAILURE_TAG = "lockstep.failure"
_CONFIG_TAG = "lockstep.config_digest"
_CHANGED_AT_TAG = "lockstep.config_changed_at"


@dataclasses.dataclass
class MLflow:
    """A hook that logs a run to MLflow: its config, its metrics and its checkpoint's path.

    However often the run is stopped or killed, it stays one MLflow run, with each step once. It
    needs the extra `mlflow`.

    Args:
        experiment: The name of the MLflow experiment, which is made if it does not exist.
        tracking_uri: The server or the local store. None is MLflow's own default, which
            MLFLOW_TRACKING_URI sets.
        run_name: The name that MLflow shows. None is the name of the run's folder.

    Raises:
        UserError: If MLflow is not installed.
    """

    kind = KINDS

    experiment: str = "lockstep"
    tracking_uri: str | None = None
    run_name: str | None = None

    def __post_init__(self) -> None:
        if importlib.util.find_spec("mlflow") is None:
            raise UserError(f"MLflow is not installed. Run: {extras.install_command('mlflow')}")
        self._run: _TrackedRun | None = None

    def __call__(self, event: Event) -> None:
        if event.kind == START:
            self._run = None  # If the next line fails, no earlier run must be left here.
            self._run = _TrackedRun(self, event)
        if self._run is None:  # The start has failed.
            return

        if event.kind in (START, END):  # The log has whatever a kill or an outage kept back.
            self._run.log(read_lines(event.model_dir))
        if event.kind in (LOOP, EVALUATION, END):
            self._run.log(event.lines)
        if event.kind in (SAVE, END):
            self._run.set_tag("lockstep.checkpoint", event.checkpoint)
        if event.kind == FAILURE:
            self._run.set_tag(_FAILURE_TAG, f"{type(event.error).__name__}: {event.error}")
        if event.kind in (END, FAILURE):
            self._run.terminate("FINISHED" if event.kind == END else "FAILED")


class _TrackedRun:
    """An MLflow run. It uses a client of its own, and leaves MLflow's active run alone."""

    def __init__(self, options: MLflow, start: Event) -> None:
        """Finds the MLflow run that an earlier start made, or makes one."""
        import mlflow

        self._entities = mlflow.entities
        self._client = client = mlflow.MlflowClient(options.tracking_uri)
        experiment = client.get_experiment_by_name(options.experiment)
        experiment_id = (
            experiment.experiment_id if experiment else client.create_experiment(options.experiment)
        )
        found = client.search_runs([experiment_id], f"tags.`{_RUN_ID_TAG}` = '{start.run_id}'")
        run = _run_to_continue(found, start) or client.create_run(
            experiment_id,
            tags={_RUN_ID_TAG: start.run_id, _FOLDER_TAG: start.model_dir},
            run_name=options.run_name or os.path.basename(start.model_dir),
        )
        self._id = run.info.run_id
        client.update_run(self._id, status="RUNNING")
        self.set_tag(_FOLDER_TAG, start.model_dir)

        if _FAILURE_TAG in run.data.tags:
            client.delete_tag(self._id, _FAILURE_TAG)

        changed_at = self._record_config(run.data, start)
        # Steps after the checkpoint are trained again, with the same results unless the config has
        # changed. MLflow cannot delete a value, so in that case it gets both.
        self._logged = {
            (name, metric.step)
            for name in run.data.metrics
            for metric in client.get_metric_history(self._id, name)
            if metric.step <= start.step or metric.timestamp >= changed_at
        }

    def log(self, lines: Iterable[LogLine]) -> None:
        """Sends those numbers of the log's lines that MLflow does not have yet."""
        metrics = {}
        for line in lines:
            step = line["step"]
            for name, value in json_values.flatten(line, "/"):
                key = _valid_name(f"{line['split']}/{name}")
                is_figure = name != "step" and isinstance(value, int | float)
                if is_figure and (key, step) not in self._logged:
                    metrics[key, step] = self._entities.Metric(key, value, _milliseconds(), step)
        self._client.log_batch(self._id, metrics=list(metrics.values()), synchronous=True)
        self._logged.update(metrics)

    def set_tag(self, name: str, value: object) -> None:
        self._client.set_tag(self._id, name, str(value))

    def terminate(self, status: str) -> None:
        self._client.set_terminated(self._id, status)

    def _record_config(self, stored: Any, start: Event) -> int:
        """Returns when the config last changed. MLflow's parameters cannot, so changes are tags."""
        config = {_valid_name(name): str(value) for name, value in start.config.items()}
        digest = json_values.json_digest(config)
        if stored.tags.get(_CONFIG_TAG) == digest:
            return int(stored.tags[_CHANGED_AT_TAG])

        changed_at = _milliseconds()
        tags = {_CHANGED_AT_TAG: str(changed_at)}
        parameters = []
        for name, value in config.items():
            if name not in stored.params:
                parameters.append(self._entities.Param(name, value))
            elif stored.params[name] != value or f"changed.{name}" in stored.tags:
                tags[f"changed.{name}"] = f"{value}, after step {start.step}"
        tag_list = [self._entities.RunTag(name, value) for name, value in tags.items()]
        self._client.log_batch(self._id, params=parameters, tags=tag_list, synchronous=True)
        self.set_tag(_CONFIG_TAG, digest)
        return changed_at


def _run_to_continue(runs: Iterable[Any], start: Event) -> Any | None:
    """A folder that has moved keeps its MLflow run. A copy has the same id, but gets its own."""
    without_folder = []
    for run in runs:
        folder = run.data.tags.get(_FOLDER_TAG, start.model_dir)
        if ownership.resolved(folder) == ownership.resolved(start.model_dir):
            return run
        if not _holds_run(folder, start.run_id):
            without_folder.append(run)
    return without_folder[0] if len(without_folder) == 1 else None


def _holds_run(folder: str, run_id: str) -> bool:
    try:
        return RunRecord.load(folder).id == run_id
    except (UserError, StorageError):  # It is gone, or out of this machine's reach.
        return False


def _valid_name(name: str) -> str:
    """MLflow takes few kinds of character, and no name that it could mistake for another path."""
    return re.sub(r"[^\w ./-]|(?<=/)[./]|/$", "_", name)


def _milliseconds() -> int:
    return time.time_ns() // 1_000_000
