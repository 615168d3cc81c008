"""Flags that several commands have, and what they turn into."""

import dataclasses
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from absl import flags

from data_io.base.errors import UserError, require_choice
from data_io.hints import COLUMN_KINDS, LAYOUTS

if TYPE_CHECKING:
    from data_io.dataset import DataOptions
    from trainer.cli.config import Config
    from trainer.cluster.strategy import Hardware
    from trainer.settings import Settings

Values: TypeAlias = flags.FlagValues
DATA_HELP = "A folder, file or glob of images, TFRecords, arrays, tables or annotations."


def text(
    values: Values, name: str, help_text: str, default: str | None = None, required: bool = False
) -> None:
    flags.DEFINE_string(name, default, help_text, flag_values=values, required=required)


def number(
    values: Values, name: str, help_text: str, default: int | None = None, least: int = 1
) -> None:
    flags.DEFINE_integer(name, default, help_text, lower_bound=least, flag_values=values)


def switch(values: Values, name: str, help_text: str) -> None:
    flags.DEFINE_boolean(name, False, help_text, flag_values=values)


def define_run(values: Values) -> None:
    text(values, "model_dir", "The run's folder.", required=True)
    text(values, "checkpoint", "'best', 'latest' or a step.", "best")
    define_trust(values)


def define_trust(values: Values) -> None:
    switch(values, "trust", "Import the code that a run or an export from elsewhere names.")


def refuse_unused(values: Values, names: Sequence[str], reason: str) -> None:
    """For flags that would have no effect. `reason` ends the sentence that says so."""
    for name in names:
        if values[name].present:
            raise UserError(f"--{name} has no effect {reason}. Drop it.")


def define_config(values: Values) -> None:
    flags.DEFINE_multi_string(
        "gin_file", [], "A gin file or a recipe. May be repeated.", flag_values=values
    )
    _define_bindings(values, "A setting, as in 'TRAIN_STEPS=500'.")
    text(values, "task", "A Python file that defines a task, as FILE.py or FILE.py:Class.")


def define_mapping(values: Values) -> None:
    _define_bindings(
        values, "For TFRecords of an unknown schema, as in \"RecordFields.image='jpg'\"."
    )


def _define_bindings(values: Values, help_text: str) -> None:
    flags.DEFINE_multi_string(
        "gin_bindings", [], f"{help_text} May be repeated.", flag_values=values
    )


def define_skipping(values: Values) -> None:
    switch(values, "skip_bad", "Leave out bad examples and list them, instead of stopping.")
    number(
        values, "skip_budget", "How many may be skipped. By default 1%, and at least 10.", least=0
    )


def define_layout(values: Values) -> None:
    text(values, "layout", f"What the data is, if that is unclear: {', '.join(LAYOUTS)}.")
    text(values, "images", "The folder of the images that a table or annotations name.")
    help_text = (
        f"How to read a table's column, as NAME:KIND, with one of {', '.join(COLUMN_KINDS)}."
    )
    flags.DEFINE_multi_string("column", [], f"{help_text} May be repeated.", flag_values=values)


def define_group(values: Values) -> None:
    help_text = "Keeps examples in one split: a column, or a regular expression for file names."
    text(values, "group", help_text)


def define_holdout(values: Values) -> None:
    help_text = "The share to validate on, if the data has no split for that. By default 0.1."
    flags.DEFINE_float("holdout", None, help_text, flag_values=values)


def define_hardware(values: Values) -> None:
    number(values, "cpu_replicas", "Split the CPU into this many replicas, and use no GPU.")
    text(values, "tpu", "'local' on a TPU VM, or the name of a pod.")


def config(values: Values, model_dir: str | None = None) -> "Config":
    """For the run in `model_dir`, if there is one."""
    from trainer.cli import config

    return config.parse(values.gin_file, values.gin_bindings, values.task, model_dir)


def settings(values: Values, parsed: "Config") -> "Settings":
    """The gin settings, with those flags that stand for one."""
    found = parsed.settings()
    given: dict[str, Any] = {
        name: values[name].value
        for name in (
            "skip_bad",
            "skip_budget",
            "train_splits",
            "holdout",
            "layout",
            "images",
            "group",
        )
        if name in values and values[name].present
    }
    if "mix" in values and values.mix:
        given["mix"] = dict(map(_path_and_share, values.mix))
    if "column" in values and values.column:
        given["columns"] = {**found.data.columns, **dict(map(_name_and_kind, values.column))}
    if given.get("layout"):
        require_choice("--layout", given["layout"], LAYOUTS)
    return dataclasses.replace(found, data=dataclasses.replace(found.data, **given))


def _path_and_share(given: str) -> tuple[str, float]:
    if not (found := re.fullmatch(r"(.+):(0?\.\d+)", given)):
        raise UserError(f"--mix is '{given}'. Give a path and its share, as in older_photos:0.3.")
    return found[1], float(found[2])


def _name_and_kind(given: str) -> tuple[str, str]:
    name, _, kind = given.rpartition(":")
    if not name:
        raise UserError(f"--column is '{given}'. Give a name and a kind, as in zip:category.")
    require_choice(f"The kind of the column '{name}'", kind, COLUMN_KINDS)
    return name, kind


def data_options(values: Values) -> "DataOptions":
    from trainer.cli import config

    return settings(values, config.parse([], values.gin_bindings)).data


def hardware(values: Values) -> "Hardware":
    """Also connects to it, which must come before any TensorFlow op."""
    from trainer.cluster.strategy import Hardware, connect

    chosen = Hardware(values.cpu_replicas, values.tpu)
    connect(chosen)
    return chosen
