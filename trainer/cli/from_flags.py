"""Turns the flags that several commands share into a config, settings and hardware.

It imports TensorFlow only within functions, so that help is instant.
"""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from absl.flags import FlagValues

from data_io.base.errors import UserError, require_choice
from data_io.base.splits import SET_NAME
from data_io.hints import COLUMN_KINDS, LAYOUTS

if TYPE_CHECKING:
    from data_io.dataset import DataOptions
    from trainer.cli.config import Config
    from trainer.cluster.strategy import Hardware
    from trainer.settings import Settings

# Each of these flags overrides the field of `DataOptions` that has the same name.
_DATA_OPTIONS = (
    "skip_bad",
    "skip_budget",
    "train_splits",
    "holdout",
    "holdout_by",
    "score_trained_examples",
    "layout",
    "images",
    "group",
    "encoding",
)


def refuse_unused(flags: FlagValues, names: Sequence[str], condition: str) -> None:
    """Refuses any of the named flags, which "has no effect" under `condition`."""
    for name in names:
        if flags[name].present:
            raise UserError(f"--{name} has no effect {condition}. Drop it.")


def parse_config(flags: FlagValues) -> "Config":
    """Applies --gin_file, --task and --gin_bindings."""
    from trainer.cli import config

    return config.parse(flags.gin_file, flags.gin_bindings, flags.task)


def stored_config(flags: FlagValues, model_dir: str) -> "Config":
    """Applies a stored run's config. If that needs code from elsewhere, it needs --trust."""
    from trainer.cli import config

    return config.load(model_dir, is_trusted=flags.trust)


def fix_threads_as_the_run_did(model_dir: str) -> None:
    """A bitwise run needs this before any TensorFlow op, which the user's modules may run."""
    from trainer.engine import determinism
    from trainer.store.record import RunRecord

    if RunRecord.load(model_dir).settings["bitwise"]:
        determinism.fix_thread_count()


def settings(flags: FlagValues, config: "Config") -> "Settings":
    """Returns the config's settings, overridden by the flags that say how to read the data."""
    from_gin = config.settings()
    overrides: dict[str, Any] = {
        name: flags[name].value for name in _DATA_OPTIONS if name in flags and flags[name].present
    }
    if "mix" in flags and flags.mix:
        overrides["mix"] = dict(map(_parse_mix, flags.mix))
    if "column" in flags and flags.column:
        overrides["columns"] = {**from_gin.data.columns, **dict(map(_parse_column, flags.column))}
    if "missing" in flags and flags.missing:
        overrides["missing_values"] = {
            **from_gin.data.missing_values,
            **_parse_missing(flags.missing),
        }
    if overrides.get("layout"):
        require_choice("--layout", overrides["layout"], LAYOUTS)
    return dataclasses.replace(from_gin, data=dataclasses.replace(from_gin.data, **overrides))


def _parse_mix(text: str) -> tuple[str, float]:
    match = re.fullmatch(r"(?P<path>.+):(?P<fraction>0?\.\d+)", text)
    if not match:
        raise UserError(f"--mix is '{text}'. Give a path and its share, as in older_photos:0.3.")
    return match["path"], float(match["fraction"])


def _parse_column(text: str) -> tuple[str, str]:
    name, _, kind = text.rpartition(":")
    if not name:
        raise UserError(f"--column is '{text}'. Give a name and a kind, as in zip:category.")
    require_choice(f"The kind of the column '{name}'", kind, COLUMN_KINDS)
    return name, kind


def _parse_missing(texts: Sequence[str]) -> dict[str, list[str]]:
    values_by_column: dict[str, list[str]] = {}
    for text in texts:
        name, _, value = text.rpartition(":")
        if not name:
            raise UserError(f"--missing is '{text}'. Give a column and a value, as in age:-999.")
        values_by_column.setdefault(name, []).append(value)
    return values_by_column


def eval_data(flags: FlagValues) -> str | dict[str, str] | None:
    """Returns the one path of --eval_data, or each of its paths by name."""
    from data_io.discover import matching_files
    from data_io.storage import files

    def name_and_path(text: str) -> tuple[str, str]:
        match = re.fullmatch(rf"({SET_NAME})=(.+)", text)
        if not match:
            return "", text
        with contextlib.suppress(UserError):  # A path may have such a start too, as year=2024 has.
            matching_files(files.absolute(text))
            return "", text
        return match[1], match[2]

    pairs = [name_and_path(text) for text in dict.fromkeys(flags.eval_data)]
    paths = dict(pairs)
    if len(pairs) > 1 and ("" in paths or len(paths) < len(pairs)):
        raise UserError(
            "--eval_data is given more than once. Give each set a name of its own, as in "
            "--eval_data=day=PATH --eval_data=night=PATH."
        )
    return paths.get("") or paths or None


def data_options(flags: FlagValues) -> "DataOptions":
    """Returns how to read the data, for a command that has no task."""
    from trainer.cli import config

    return settings(flags, config.parse([], flags.gin_bindings)).data


def connect_hardware(flags: FlagValues) -> "Hardware":
    """Connects to the chosen hardware and returns it. This must come before any TensorFlow op."""
    from trainer.cluster.strategy import Hardware, connect

    hardware = Hardware(flags.cpu_replicas, flags.tpu)
    connect(hardware)
    return hardware
