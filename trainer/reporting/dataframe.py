"""`history`, which gives a run's log as a DataFrame."""

import os

import pandas as pd

from data_io.base.json_values import flatten
from trainer.store import record
from trainer.store.metrics import read_lines


def history(model_dir: str | os.PathLike[str]) -> pd.DataFrame:
    """Returns what a run has logged so far, with a row for each line of its metrics.jsonl.

    The columns are `step`, `split` and the figures. A nested figure has its keys joined by slashes.

    Args:
        model_dir: The run's folder.

    Raises:
        UserError: If the folder holds no run.
    """
    folder = record.resolve_model_dir(model_dir)
    record.RunRecord.load(folder)  # It refuses any other folder.
    rows = [dict(flatten(line, "/")) for line in read_lines(folder)]
    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=["step", "split"])
