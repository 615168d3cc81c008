"""run.json: what a run is, so that it can be resumed, evaluated and exported, or refused."""

import dataclasses
import enum
import json
import os
from collections.abc import Mapping
from typing import Any

from data_io import order as orders
from data_io.base.errors import UserError
from data_io.base.text import as_json
from data_io.order import ORDER_VERSION, Order
from data_io.schema import Schema
from data_io.storage import files
from trainer.monitor import Monitor
from trainer.rules import Rules
from trainer.settings import Settings
from trainer.store import migrations
from trainer.store.changes import changes
from trainer.store.history import Period

RUN_VERSION = 4
RECORD = "run.json"
_CHANGES_SHOWN = 8


class Features(str, enum.Enum):
    """Where the features that are evaluated come from, which decides what an export takes."""

    PREPROCESSED = "preprocessed"  # As `preprocess` gives them.
    CHANGED = "changed"  # By a wrapper of the standard input, which an export cannot hold.
    OWN = "own"  # From the task's own dataset.
    UNKNOWN = "unknown"  # In a record of version 1.


@dataclasses.dataclass
class RunRecord:
    schema: Schema
    fitted: Mapping[str, Any]
    order: Order | None
    identity: dict[str, Any]  # What a resume may not change.
    validation: dict[str, Any]  # Identifies the validation data.
    data: str | None  # Where the data was last found. None for arrays in memory.
    eval_data: str | None
    settings: dict[str, Any]
    total_steps: int
    monitor: Monitor
    microbatch: dict[str, Any]
    starts: list[int]  # The step at each start.
    features: Features = Features.UNKNOWN
    rules: Rules = dataclasses.field(default_factory=Rules)
    frozen: dict[str, list[Any]] | None = None  # Only if `Task.initialize` changed that.
    history: list[Period] = dataclasses.field(default_factory=list)  # Its last is the run now.
    # What `adapt` taught the layers of the "task" and of the "model".
    adapted_layers: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    def save(self, model_dir: str) -> None:
        content = dataclasses.asdict(self) | {"monitor": str(self.monitor)}
        content |= {"order": self.order and orders.to_json(self.order)}
        content |= {"schema": self.schema.to_json()}
        files.write_versioned(os.path.join(model_dir, RECORD), RUN_VERSION, content)

    @classmethod
    def load(cls, model_dir: str) -> "RunRecord":
        path = os.path.join(model_dir, RECORD)
        if not files.exists(path):
            raise UserError(
                f"{model_dir} holds no run and no checkpoint: it has no {RECORD}. Train first, or "
                "check --model_dir."
            )
        with files.interpreting(path):
            stored = json.loads(files.read_bytes(path))
            version = int(stored.pop("version"))
            files.require_version(path, version, RUN_VERSION)
            migrations.migrate_run_record(stored, version)
            return cls._from_json(stored, path)

    @classmethod
    def _from_json(cls, stored: dict[str, Any], path: str) -> "RunRecord":
        if order := stored.pop("order"):
            files.require_version(f"The example order in {path}", order["version"], ORDER_VERSION)
        for holder in (stored, *stored["history"]):
            # With the defaults of any settings that have been added since.
            holder["settings"] = as_json(Settings.from_json(holder["settings"]).to_json())
        stored["history"] = [Period(**period) for period in stored["history"]]
        stored["monitor"] = Monitor.parse(stored["monitor"])
        stored["features"] = Features(stored["features"])
        stored["rules"] = Rules(**stored["rules"])
        stored["order"] = order and orders.from_json(order)
        return cls(Schema.from_json(stored.pop("schema")), **stored)

    def stored_settings(self) -> Settings:
        return Settings.from_json(self.settings)


def run_folder(model_dir: str | os.PathLike[str]) -> str:
    path = files.absolute(os.fspath(model_dir))
    if set(path) & set("*?[\\"):
        raise UserError(
            f"TensorFlow would read {path} as a pattern, and not find its checkpoints again. "
            "Use a path without * ? [ or a backslash."
        )
    return path


def require_same(model_dir: str, stored: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuses if any entry of `now` differs from the run's."""
    known = [name for name in now if name in stored]  # Later versions compare more.
    found = list(changes({n: stored[n] for n in known}, as_json({n: now[n] for n in known})))
    if found:
        more = [f"and {len(found) - _CHANGES_SHOWN} more"] if len(found) > _CHANGES_SHOWN else []
        raise UserError(
            "\n  ".join([f"{model_dir} holds a different run:", *found[:_CHANGES_SHOWN], *more])
            + "\nRestore what changed, or train in a new model_dir."
        )
