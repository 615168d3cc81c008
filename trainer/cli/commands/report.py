"""Write the run's report.html, a page that works offline.

It also lists the training examples that are most likely to be mislabelled. Given several runs, it
compares them.

Examples:
  lockstep report --model_dir=run
  lockstep report --model_dir=run --model_dir=other_run --output=comparison.html
"""

from absl import flags

from data_io.base.errors import UserError
from trainer.cli.commands import shared


def define_flags(values: shared.Values) -> None:
    help_text = "The run's folder. May be repeated."
    flags.DEFINE_multi_string("model_dir", None, help_text, flag_values=values, required=True)
    shared.text(values, "output", "The page to write, when runs are compared.")
    shared.text(values, "data", "The run's data, if it has moved.")
    shared.define_trust(values)


def run(values: shared.Values) -> None:
    if not values.output and len(values.model_dir) > 1:
        raise UserError("To compare runs, name the page to write: --output=comparison.html.")
    if values.output:
        shared.refuse_unused(values, ["data"], "with --output, which compares logs")
        from trainer.reporting import comparison

        print(comparison.write(values.model_dir, values.output))
    else:
        _of_one_run(values)


def _of_one_run(values: shared.Values) -> None:
    from data_io.base.console import hushed, say
    from trainer.cli import config
    from trainer.cluster.strategy import Hardware
    from trainer.jobs.evaluate import evaluation, scored_data
    from trainer.reporting import report
    from trainer.store import record, run_folder
    from trainer.store.checkpoints import Checkpoints

    folder = record.run_folder(values.model_dir[0])
    stored = record.RunRecord.load(folder)
    for path in run_folder.foreign_report(folder):
        raise run_folder.not_ours(path)
    step = None
    try:
        best = Checkpoints(folder).choose("best", "Run the training command again.")
        step, task = best.progress.step, config.load(folder, values.trust).task()
        scorer = evaluation.Scorer(task, folder, values.data, None, Hardware())
        if scorer.scored != scored_data.OWN:
            raise UserError(f"{values.data} is not the run's validation data.")
        exhibits = scorer.exhibits(best)
    except UserError as error:  # The curves are worth having even when the data has gone.
        if values.data or not (page := report.write_without_data(folder, step)):
            raise UserError(f"{error.message} The report is left as it was.") from error
        say(f"The task's own parts could not be made anew: {error.message}")
    else:
        try:
            with hushed():  # How the data is read was said for validation.
                train = scored_data.stored_sources(task, stored, folder, values.data).train
            if train:
                exhibits = [*exhibits, *scorer.suspects(best, train)]
        except UserError as error:
            say(f"No wrong labels were looked for: {error.message}")
        page = report.write(folder, step, exhibits)
    print(page)
