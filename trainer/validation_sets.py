"""Several validation sets by name: what the log calls each, and which picks the best checkpoint."""

import os
import re
from collections.abc import Collection, Mapping
from typing import TypeAlias, cast

import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.splits import SET_NAME, VALIDATION
from data_io.dataset import Data
from data_io.tabular.parts import is_dataframe
from trainer.monitor import Monitor

EvalData: TypeAlias = Data | Mapping[str, Data]


def by_split(eval_data: EvalData | None, monitor: str | None) -> dict[str, Data]:
    """Returns each set under its split in the log, first the one that picks the best checkpoint.

    Raises:
        UserError: If a name could not be that of a folder.
    """
    if eval_data is None:
        return {}
    if not (
        isinstance(eval_data, Mapping) and eval_data and all(map(_is_data, eval_data.values()))
    ):
        return {VALIDATION: cast(Data, eval_data)}
    for name in eval_data:
        if not re.fullmatch(SET_NAME, str(name)):
            raise UserError(f"A validation set is called {name!r}. Use letters, digits, _ and -.")
    sets = {f"{VALIDATION}/{name}": cast(Data, data) for name, data in eval_data.items()}
    monitored, _ = split_and_metric(Monitor.parse(monitor).name if monitor else "", sets)
    return {monitored: sets[monitored], **sets}


def split_and_metric(monitored_name: str, splits: Collection[str]) -> tuple[str, str]:
    """Takes `SET/METRIC` apart. A name that starts with no set's is a metric of the first split."""
    for split in splits:
        for prefix in (f"{split}/", f"{name_of(split)}/"):
            if name_of(split) and monitored_name.startswith(prefix):
                return split, monitored_name.removeprefix(prefix)
    return next(iter(splits)), monitored_name


def name_of(split: str) -> str:
    """The set's own name, which is empty if it has none."""
    return split.partition("/")[2]


def _is_data(value: object) -> bool:
    """Whether the value is a whole data set, and not one of the arrays of a single set."""
    return isinstance(value, str | os.PathLike | Mapping | tf.data.Dataset) or is_dataframe(value)
