"""Run an export over images, TFRecords, arrays, a table or JSON Lines.

Example:
  lockstep predict --model=model --input=new_photos --output=predictions.csv
"""

from absl.flags import FlagValues

from data_io.base.errors import UserError
from trainer.cli import define, from_flags


def define_flags(flags: FlagValues) -> None:
    define.string(flags, "model", "The folder of an export.", required=True)
    define.string(flags, "input", f"{define.DATA_HELP} It needs no labels.", required=True)
    define.string(flags, "output", "The .jsonl, .csv or .parquet file to write.", required=True)
    define.string(flags, "split", "Predict only for this split of the input.")
    define.switch(flags, "probabilities", "Also write every class's probability.")
    define.string(flags, "draw", "Draw the predictions into this folder, if the task can.")
    define.string(flags, "masks", "Write a PNG of class indexes for each image into this folder.")
    define.switch(flags, "allow_unfamiliar", "Predict for a table that is unlike training's.")
    define.cpu_replicas_flag(flags)
    define.trust_flag(flags)
    define.skipping_flags(flags)
    define.layout_flags(flags)
    define.record_fields_flag(flags)


def run(flags: FlagValues) -> None:
    if not flags.output.lower().endswith((".jsonl", ".csv", ".parquet")):
        raise UserError(
            f"--output is {flags.output}. Give it the extension .jsonl, .csv or .parquet."
        )

    from data_io.storage import files
    from trainer.cluster import strategy
    from trainer.jobs.predict import prediction_job, predictor

    cluster = strategy.connect(strategy.Hardware(flags.cpu_replicas))
    with cluster.watching_peers():
        count = prediction_job.PredictionJob(
            options=from_flags.data_options(flags),
            model=predictor.Predictor(files.absolute(flags.model), flags.trust, cluster.devices),
            cluster=cluster,
            input=flags.input,
            split=flags.split,
            all_outputs=flags.probabilities,
            draw=flags.draw,
            masks=flags.masks,
            allow_unfamiliar=flags.allow_unfamiliar,
        ).write(flags.output)
    cluster.wait_before_exit()
    if cluster.is_chief:
        print(f"Wrote {count:,} predictions to {flags.output}")
