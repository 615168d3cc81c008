"""run.json: what a run is, so that it can be resumed, evaluated and exported, or refused."""

import dataclasses
import enum
import json
import os
import secrets
from collections.abc import Mapping
from typing import Any

from data_io import order as orders
from data_io.base.errors import UserError
from data_io.base.json_values import flatten, json_round_trip
from data_io.dataset import DataOptions
from data_io.hints import Hints
from data_io.order import ORDER_VERSION, Order
from data_io.schema import Schema
from data_io.storage import files, versioned
from trainer.monitor import Monitor
from trainer.rules import Rules
from trainer.settings import Settings
from trainer.store import migrations
from trainer.store.changes import describe_changes
from trainer.store.history import Period

RUN_VERSION = 8
RECORD = "run.json"
_CHANGES_SHOWN = 8


class Features(str, enum.Enum):
    """Where the features that are evaluated come from, which decides what an export takes."""

    PREPROCESSED = "preprocessed"  # As `preprocess` gives them.
    CHANGED = "changed"  # By a wrapper of the standard input, which an export cannot hold.
    OWN = "own"  # From the task's own dataset.
    UNKNOWN = "unknown"  # They count as OWN if the task overrides `input_fn`.


@dataclasses.dataclass(frozen=True)
class Parent:
    """The run that a branch was made from, and the last step that the two share."""

    model_dir: str
    id: str
    step: int


@dataclasses.dataclass
class RunRecord:
    """The content of run.json. The fields' names are its keys."""

    schema: Schema  # Of the training data.
    fitted: Mapping[str, Any]  # What `Task.fit` gave.
    order: Order | None  # None if the task brings its own input.
    identity: dict[str, Any]  # What a resume may not change.
    validation: dict[str, Any]  # Identifies the validation data.
    data: str | None  # Where the data was last found. None for arrays in memory.
    eval_data: str | None
    settings: dict[str, Any]  # Of the newest start, as `Settings.to_json` gives them.
    total_steps: int
    monitor: Monitor
    microbatch: dict[str, Any]  # Its `size`, and the `reason` that it was chosen for.
    starts: list[int]  # The step at each start.
    features: Features = Features.UNKNOWN
    rules: Rules = dataclasses.field(default_factory=Rules)
    frozen: dict[str, list[Any]] | None = None  # What is frozen, if `Task.initialize` set that.
    history: list[Period] = dataclasses.field(
        default_factory=list
    )  # The last period is the present.
    # What `adapt` taught the layers of the "task" and of the "model".
    adapted_layers: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    id: str = ""  # Random, and the same through all starts. A run gets it when it is next started.
    parent: Parent | None = None
    # By these, `replay` and `branch` know whether a new model starts as the run's did.
    initial_weight_norms: dict[str, float] = dataclasses.field(default_factory=dict)
    # The path of each named validation set, by its name. `eval_data` is one of them.
    named_eval_data: dict[str, str | None] = dataclasses.field(default_factory=dict)

    def save(self, model_dir: str) -> None:
        content = dataclasses.asdict(self) | {
            "monitor": str(self.monitor),
            "order": self.order and orders.to_json(self.order),
            "schema": self.schema.to_json(),
        }
        versioned.write_versioned(os.path.join(model_dir, RECORD), RUN_VERSION, content)

    @classmethod
    def load(cls, model_dir: str) -> "RunRecord":
        """Reads the record of any version up to this one.

        Raises:
            UserError: If it is missing, damaged, or from a newer version.
        """
        path = os.path.join(model_dir, RECORD)
        if not files.exists(path):
            raise UserError(
                f"{model_dir} holds no run and no checkpoint: it has no {RECORD}. Train first, or "
                "check --model_dir."
            )
        with versioned.reporting_damage(path):
            stored = json.loads(files.read_bytes(path))
            version = int(stored.pop("version"))
            versioned.require_version(path, version, RUN_VERSION)
            migrations.migrate_run_record(stored, version)
            return cls._from_json(stored, path)

    @classmethod
    def _from_json(cls, stored: dict[str, Any], path: str) -> "RunRecord":
        if order := stored["order"]:
            versioned.require_version(
                f"The example order in {path}", order["version"], ORDER_VERSION
            )
            stored["order"] = orders.from_json(order)
        for holder in (stored, *stored["history"]):
            # This fills in the defaults of any settings that the record lacks.
            holder["settings"] = json_round_trip(Settings.from_json(holder["settings"]).to_json())
        stored["schema"] = Schema.from_json(stored["schema"])
        stored["monitor"] = Monitor.parse(stored["monitor"])
        stored["features"] = Features(stored["features"])
        stored["rules"] = Rules(**stored["rules"])
        stored["history"] = [Period(**period) for period in stored["history"]]
        if stored.get("parent"):
            stored["parent"] = Parent(**stored["parent"])
        return cls(**stored)

    @property
    def hardware(self) -> str:
        """That of the newest start, in words."""
        return str(self.microbatch["reason"]["on"])

    def recorded_eval_data(self) -> str | dict[str, str] | None:
        """The `eval_data` of the newest start, as far as it had paths."""
        named = {name: path for name, path in self.named_eval_data.items() if path}
        return named or self.eval_data

    def flat_settings(self) -> dict[str, Any]:
        """Returns everything that defines the run now, under dotted names."""
        basics = {
            "task": self.identity["task"],
            "data": self.data,
            "eval_data": self.recorded_eval_data(),
            "training data": self.identity["data"],
            "steps": self.total_steps,
        }
        return dict(flatten(basics | self.settings | self.history[-1].task))

    def stored_settings(self) -> Settings:
        return Settings.from_json(self.settings)

    def with_encoding(self, encoding: str | None) -> "RunRecord":
        """Returns a copy of the record that reads text files in this encoding."""
        data = self.settings["data"] | {"encoding": encoding}
        return dataclasses.replace(self, settings=self.settings | {"data": data})

    def hints(self, options: DataOptions) -> Hints:
        """Returns the hints with which this run reads its own training data."""
        hints = dataclasses.replace(options.hints(), stored_schema=self.schema)
        return self.rules.applied_to(hints)


def new_id() -> str:
    return secrets.token_hex(16)


def resolve_model_dir(model_dir: str | os.PathLike[str]) -> str:
    """Returns the absolute path. Raises UserError if TensorFlow would take it for a pattern."""
    path = files.absolute(os.fspath(model_dir))
    if set(path) & set("*?[\\"):
        raise UserError(
            f"TensorFlow would read {path} as a pattern, and not find its checkpoints again. "
            "Use a path without * ? [ or a backslash."
        )
    return path


def require_same(model_dir: str, stored: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Raises UserError if any entry of `now` differs from the run's. One that it lacks passes."""
    names = [name for name in now if name in stored]
    before = {name: stored[name] for name in names}
    changes = list(describe_changes(before, json_round_trip({name: now[name] for name in names})))
    if not changes:
        return
    lines = [f"{model_dir} holds a different run:", *changes[:_CHANGES_SHOWN]]
    if len(changes) > _CHANGES_SHOWN:
        lines.append(f"and {len(changes) - _CHANGES_SHOWN} more")
    raise UserError("\n  ".join(lines) + "\nRestore what changed, or train in a new model_dir.")
