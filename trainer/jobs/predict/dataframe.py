"""`predict`, which gives an export's predictions as a DataFrame."""

import os

import pandas as pd

from data_io.base.errors import UserError
from data_io.dataset import Data, DataOptions
from data_io.storage import files
from trainer.cluster.strategy import single_replica
from trainer.jobs.predict.prediction_job import PredictionJob
from trainer.jobs.predict.predictor import Predictor


def predict(
    model: str | os.PathLike[str],
    inputs: Data,
    *,
    split: str | None = None,
    all_outputs: bool = False,
    options: DataOptions = DataOptions(),  # noqa: B008
    allow_unfamiliar: bool = False,
    trust: bool = False,
) -> pd.DataFrame:
    """Runs an export on this machine, and returns the rows that `lockstep predict` would write.

    They are in the order of the inputs, and have the index of a pandas DataFrame that they are for.

    Args:
        model: The folder of a SavedModel that `export` wrote.
        inputs: A path, a DataFrame or a dict of arrays. It needs no labels.
        split: The split to predict for. The default is all.
        all_outputs: Whether to include what the command writes only on request, such as each
            class's probability.
        options: How to read the inputs, and whether to skip bad ones.
        allow_unfamiliar: Whether to predict for a table that is plainly unlike training's.
        trust: Whether an export from elsewhere may import the code that it names.

    Raises:
        UserError: If the export cannot be loaded, or an input is bad.
    """
    if isinstance(inputs, pd.DataFrame) and options.skip_bad:
        raise UserError(
            "With skip_bad, the answers would not line up with the DataFrame's rows. Drop its bad "
            "rows yourself."
        )
    job = PredictionJob(
        model=Predictor(files.absolute(model), trust),
        cluster=single_replica(),
        input=inputs,
        split=split,
        all_outputs=all_outputs,
        options=options,
        allow_unfamiliar=allow_unfamiliar,
    )
    answers = job.to_table().to_pandas()
    if isinstance(inputs, pd.DataFrame) and len(answers) == len(inputs):
        answers.index = inputs.index  # Or pandas would assign them to other rows.
    return answers
