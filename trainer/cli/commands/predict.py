"""Run an export over images, TFRecords, arrays or a table.

Example:
  lockstep predict --model=model --input=new_photos --output=answers.csv
"""

from data_io.base.errors import UserError
from trainer.cli.commands import shared


def define_flags(values: shared.Values) -> None:
    shared.text(values, "model", "An export's folder.", required=True)
    shared.text(values, "input", f"{shared.DATA_HELP} It needs no labels.", required=True)
    shared.text(values, "output", "A .jsonl, .csv or .parquet file to write.", required=True)
    shared.text(values, "split", "Only this split of the input.")
    shared.switch(values, "probabilities", "Also write every class's probability.")
    shared.text(values, "draw", "A folder for pictures of the answers, if the task draws them.")
    shared.text(values, "masks", "A folder for a PNG of class indexes for each image.")
    shared.define_trust(values)
    shared.define_skipping(values)
    shared.define_layout(values)
    shared.define_mapping(values)


def run(values: shared.Values) -> None:
    if not values.output.lower().endswith((".jsonl", ".csv", ".parquet")):
        raise UserError(
            f"--output is {values.output}. Give it the extension .jsonl, .csv or .parquet."
        )
    from data_io.storage import files
    from trainer.jobs.predict import prediction_job, predictor

    job = prediction_job.Job(
        options=shared.data_options(values),
        model=predictor.Exported(files.absolute(values.model), values.trust),
        **{
            name: values[name].value
            for name in ("input", "output", "split", "probabilities", "draw", "masks")
        },
    )
    print(f"Wrote {job.run():,} predictions to {values.output}")
