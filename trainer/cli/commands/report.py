"""Write the run's report.html, a page that works offline.

It also lists the training examples that are most likely to be mislabelled. Given several runs, it
compares them.

Examples:
  lockstep report --model_dir=run
  lockstep report --model_dir=run --model_dir=other_run --output=comparison.html
"""

from absl.flags import FlagValues

from data_io.base.console import say, silenced
from data_io.base.errors import UserError
from trainer.cli import define, from_flags


def define_flags(flags: FlagValues) -> None:
    define.repeated(flags, "model_dir", "The run's folder.", required=True)
    define.string(flags, "output", "The page to write, when runs are compared.")
    define.string(flags, "data", "The run's data, if it has moved.")
    define.trust_flag(flags)


def run(flags: FlagValues) -> None:
    if flags.output:
        print(_write_comparison(flags))
    elif len(flags.model_dir) == 1:
        print(_write_report(flags))
    else:
        raise UserError("To compare runs, name the page to write: --output=comparison.html.")


def _write_comparison(flags: FlagValues) -> str:
    """Writes the page that compares the runs, and returns its path."""
    from_flags.refuse_unused(flags, ["data"], "with --output, which compares logs")

    from trainer.reporting import comparison

    return comparison.write(flags.model_dir, flags.output)


def _write_report(flags: FlagValues) -> str:
    """Writes one run's report, from its best checkpoint, and returns its path."""
    from trainer.cluster.strategy import single_replica
    from trainer.jobs.evaluate import evaluation, scored_data
    from trainer.reporting import report
    from trainer.store import record, run_folder
    from trainer.store.checkpoints import Checkpoints

    folder = record.resolve_model_dir(flags.model_dir[0])
    run_record = record.RunRecord.load(folder)
    if foreign_report := next(iter(run_folder.foreign_report(folder)), None):
        raise run_folder.foreign_file_error(foreign_report)

    step = None
    try:
        best = Checkpoints(folder).choose("best", "Run the training command again.")
        task = from_flags.stored_config(flags, folder).task()
        step = best.progress.step
        scorer = evaluation.Scorer(task, folder, flags.data, None, single_replica())
        if scorer.scored != scored_data.OWN_VALIDATION:
            raise UserError(f"{flags.data} is not the run's validation data.")
        sections = list(scorer.report_sections(best))
    except UserError as error:
        # The curves are worth having even when the data has gone.
        page = None if flags.data else report.write_without_data(folder, step)
        if not page:
            raise UserError(f"{error.message} The report is left as it was.") from error
        say(f"The task's own parts could not be made anew: {error.message}")
        return page

    try:
        with silenced():  # How the data is read has already been said, for validation.
            train = scored_data.stored_sources(task, run_record, folder, flags.data).train
        if train:
            sections += scorer.suspect_sections(best, train)
    except UserError as error:
        say(f"No wrong labels were looked for: {error.message}")
    return report.write(folder, step, sections)
