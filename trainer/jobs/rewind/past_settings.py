"""Makes the `Settings` that held in an earlier period of a run, from what run.json has."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from data_io.base.errors import UserError
from data_io.base.json_values import json_round_trip
from data_io.dataset import DataOptions
from data_io.sources.options import InputOptions
from data_io.sources.tfrecord.schemas import RecordFields
from tasks.base import Task
from trainer.jobs.rewind.past_run import PastRun
from trainer.jobs.setup.task_setup import with_adapter_optimization
from trainer.jobs.setup.virtual_batches import default_size
from trainer.settings import Group, Optimization, Settings
from trainer.store.history import Period


def settings_in(past: PastRun, period: Period, task: Task, given: Settings | None) -> Settings:
    """Returns a period's settings. `given` supplies those that run.json can only describe.

    Raises:
        UserError: If it lacks an optimizer or a function that the run had.
    """
    given = with_adapter_optimization(task, given or Settings(), past.record)
    stored = period.settings | {"input": period.settings["input"] | {"service": None}}
    if stored["virtual_batch_size"] == default_size(stored["global_batch_size"]):
        # With a smaller MICROBATCH_SIZE, the default is allowed and a given size is refused.
        stored["virtual_batch_size"] = None
    objectives = {name: given.objectives.get(name, Optimization()) for name in stored["objectives"]}
    given = dataclasses.replace(given, objectives=objectives)
    try:
        return _with_stored_values(given, json_round_trip(given.to_json()), stored)
    except UserError as error:
        raise UserError(
            f"After step {period.after:,}, {past.folder} had a setting that no file holds, "
            "such as an optimizer object. In Python, pass the `settings` that it then had. "
            f"({error.message})"
        ) from error


def _with_stored_values(value: Any, value_json: Any, stored_json: Any) -> Any:
    """Keeps each part of `value` whose JSON is the stored one, and rebuilds the others."""
    if value_json == stored_json:
        return value
    if isinstance(value, Settings | Optimization | DataOptions | InputOptions | RecordFields):
        fields = {
            name: _with_stored_values(getattr(value, name), value_json[name], stored_json[name])
            for name in stored_json
            if value_json[name] != stored_json[name]
        }
        if "groups" in fields:
            fields["groups"] = [Group(**group) for group in stored_json["groups"]]
        return dataclasses.replace(value, **fields)
    if hasattr(value, "from_config") and isinstance(stored_json, dict):  # An optimizer object.
        changed = {k: v for k, v in stored_json.items() if v != value_json.get(k)}
        if all(isinstance(each, int | float) for each in changed.values()):
            return type(value).from_config(value.get_config() | changed)
    if isinstance(value, Mapping) and value.keys() == stored_json.keys():
        return {
            name: _with_stored_values(value[name], value_json[name], stored_json[name])
            for name in stored_json
        }
    return tuple(stored_json) if isinstance(stored_json, list) else stored_json
