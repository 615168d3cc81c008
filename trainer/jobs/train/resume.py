"""Going on with a stored run: restoring its checkpoint, and dealing with what has changed since."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.base.splits import TRAIN
from trainer.engine.input.own_input import hosts_overlap
from trainer.jobs.setup.assembly import Assembly
from trainer.monitor import Monitor, Rank
from trainer.store import checkpoints, history, record
from trainer.store.bundles import Region
from trainer.store.checkpoints import Checkpoints, Values
from trainer.store.history import Period
from trainer.store.metrics import is_validation, read_lines
from trainer.store.progress import Progress
from trainer.store.record import RunRecord

_LOSS_SCALE = "loss_scale/"
_NOTABLE_RATE_CHANGE = 0.1  # As a fraction of the learning rate.


def restore(
    folder: str, assembly: Assembly, stored_run: RunRecord, step: int | None = None
) -> Progress:
    """Loads a checkpoint into `assembly`, by default the newest sound one. Returns its progress.

    Raises:
        UserError: If the model is not the run's, or gives other outputs with the same weights.
    """
    record.require_same(folder, stored_run.identity, assembly.identity)

    def what_this_worker_holds(name: str, shape: tuple[int, ...]) -> Region:
        region = assembly.state.regions.get(name)
        return region if region and region.whole_shape == shape else Region.whole(shape)

    checkpoint = Checkpoints(folder).choose(step or "latest", select=what_this_worker_holds)
    assign_state(assembly, checkpoint.values, checkpoint.path)
    with assembly.state.averaged():
        assembly.probe.verify(checkpoint.reference_outputs, checkpoint.path)

    # A checkpoint that names no criterion for its best goes by that of the run's first period.
    criterion = checkpoint.progress.best_criterion or stored_run.history[0].best_criterion
    return dataclasses.replace(checkpoint.progress, best_criterion=criterion)


def assign_state(assembly: Assembly, values: Values, origin: str) -> None:
    """Gives the model and the optimizers these values of `TrainState.variables`."""
    variables = assembly.state.variables()
    # The loss scale belongs to float16 alone, and precision may change between starts.
    on_one_side_only = {name for name in variables.keys() ^ values.keys() if _LOSS_SCALE in name}
    checkpoints.assign_exactly(
        {name: variable for name, variable in variables.items() if name not in on_one_side_only},
        {name: value for name, value in values.items() if name not in on_one_side_only},
        origin,
    )
    assembly.network.refresh_constants()


def owes_evaluation(folder: str, progress: Progress, total_steps: int) -> bool:
    """Whether the restored step is still to be evaluated.

    That is so after a stop in mid-evaluation, and if the run is shortened to end at this step.
    """
    if progress.needs_evaluation:
        return True
    if progress.step != total_steps or progress.step == progress.best_step:
        return False
    evaluated_steps = [line["step"] for line in read_lines(folder) if is_validation(line)]
    return progress.step not in evaluated_steps


def last_saved_period(stored_run: RunRecord, current: Period) -> Period:
    """The period in which the newest checkpoint was saved."""
    return (history.surviving_periods(stored_run.history, current) or stored_run.history)[-1]


@dataclasses.dataclass(frozen=True)
class Resume:
    """A stored run at its restored checkpoint, beside the period that this start would begin."""

    folder: str
    assembly: Assembly
    stored_run: RunRecord
    progress: Progress
    current: Period

    @property
    def previous(self) -> Period:
        return last_saved_period(self.stored_run, self.current)

    @property
    def is_idle(self) -> bool:
        """Whether the run is over, with nothing to train, to evaluate or to record anew."""
        progress = self.progress
        current = self.current
        if progress.needs_evaluation or progress.best_criterion != current.best_criterion:
            return False
        periods = self.stored_run.history
        is_shortened = progress.step == current.total_steps < self.stored_run.total_steps
        has_unsaved_periods = history.surviving_periods(periods, current) != periods
        return _is_over(progress, current) and not is_shortened and not has_unsaved_periods

    def accept_changes(self, periods: Sequence[Period]) -> Progress:
        """Checks and reports what has changed, and returns the progress to go on from.

        Args:
            periods: The run's history, including the current period.

        Raises:
            UserError: If the run has no step left for the changes to apply to.
        """
        self._require_steps_for_changes()
        if self.assembly.cluster.is_chief:
            for notice in self._describe_changes():
                say(notice)

        if self.is_idle:
            progress = self.progress
            periods = self.stored_run.history
        else:
            progress = self._keeping_existing_checkpoints()
        progress = progress.with_criterion(self.current.best_criterion)
        is_just_restored = progress.best_step == progress.step
        return progress if is_just_restored else with_sound_best(self.folder, progress, periods)

    def _require_steps_for_changes(self) -> None:
        """A record must not show settings that no step was run with."""
        progress = self.progress
        current = self.current
        if current.total_steps < progress.step:
            raise UserError(
                f"The run in {self.folder} is at step {progress.step:,}, past the "
                f"{current.total_steps:,} steps that are now set. Set at least as many, or train "
                "in a new model_dir."
            )

        previous = history.surviving_periods(self.stored_run.history, current)[-1]
        changes: list[str] = []
        # An evaluation that is still to come may have failed for want of such a change.
        if not progress.needs_evaluation:
            changes += current.scoring_changes_from(previous)
        if not self.is_idle:  # The record is written anew.
            changes += current.optimization_changes_from(previous)
        if changes and _is_over(progress.with_criterion(current.best_criterion), current):
            heading = f"The run in {self.folder} has no step left for these changes to apply to:"
            raise UserError(
                "\n  ".join([heading, *changes]) + "\nRaise TRAIN_STEPS to go on with them, or "
                "train in a new model_dir. `lockstep evaluate --data` scores other data."
            )

    def _keeping_existing_checkpoints(self) -> Progress:
        """Protects the checkpoints of a run that had finished, or that used to keep more."""
        previous = self.previous
        keep = self.current.settings["keep_checkpoints"]
        if not _is_over(self.progress, previous) and keep >= previous.settings["keep_checkpoints"]:
            return self.progress
        steps = Checkpoints(self.folder).steps()
        return self.progress.keeping(step for step in steps if step <= self.progress.step)

    def _describe_changes(self) -> Iterator[str]:
        current = self.current
        previous = self.previous
        if history.POSTPROCESS in current.changed_behaviour(previous):
            yield "The task's postprocess gives other results. Exports will now have the new one."
        if self.is_idle:
            for change in current.optimization_changes_from(previous):
                yield f"Not applied, since the run has no step left: {change}"
            return

        for change in current.changes_from(previous):
            yield f"Changed since the last start: {change}"
        if self.progress.best_criterion != current.best_criterion:
            yield "The scores no longer compare with earlier ones, so the best is chosen afresh."
        if current.total_steps != previous.total_steps:
            yield from self._describe_new_rates()
        yield from self._describe_new_shards()

    def _describe_new_rates(self) -> Iterator[str]:
        """A schedule spans the whole run, so another length moves the learning rate."""
        step = self.progress.step
        lines = [
            line
            for line in read_lines(self.folder)
            if line["split"] == TRAIN and line["step"] == step
        ]
        for objective, updater in self.assembly.state.updaters.items():
            name = updater.objective.qualify("learning_rate")
            old_rate = lines[-1].get(name) if lines else None
            new_rate = updater.rate_on_host(step, self.progress.rates.get(objective))
            if old_rate is None or math.isclose(old_rate, new_rate, rel_tol=_NOTABLE_RATE_CHANGE):
                continue
            yield (
                f"The schedule now spans {self.assembly.total_steps:,} steps, so {name} goes from "
                f"{old_rate:.2g} to {new_rate:.2g}."
            )

    def _describe_new_shards(self) -> Iterator[str]:
        training_input = self.assembly.training_input
        workers_now = self.assembly.cluster.workers
        workers_before = self.previous.workers
        if not training_input.plan.skips_to_start or workers_before in (None, workers_now):
            return
        most_workers = max(workers_now, workers_before or 1)
        if training_input.has_own_dataset and hosts_overlap(training_input, most_workers):
            return  # Lockstep shards it by position, which is the same for any number of workers.
        yield (
            f"The number of workers was {workers_before} and is now {workers_now}, so input_fn "
            "makes other shards. Each worker skips its share of the examples that are done. Within "
            "the current pass over the data, some examples may be repeated, and as many left out. "
            "Later passes are whole."
        )


def _is_over(progress: Progress, period: Period) -> bool:
    return progress.is_final(period.total_steps, period.settings["patience"])


def with_sound_best(folder: str, progress: Progress, periods: Sequence[Period]) -> Progress:
    """Replaces a best checkpoint that is unknown, damaged or missing by the best that is left."""
    store = Checkpoints(folder)
    lost_step = progress.best_step
    if lost_step is not None and store.is_sound(lost_step):
        return progress

    ranks = _logged_ranks(folder, progress, periods, set(store.steps()) - {lost_step})
    # Of equally good steps, the earliest comes first.
    best_first = sorted(ranks, key=lambda step: (ranks[step], -step), reverse=True)
    best_step = next((step for step in best_first if store.is_sound(step)), None)
    if lost_step is not None:
        instead = "No other was scored."
        if best_step:
            instead = f"Step {best_step:,} is the best that is left."
        say(f"The best checkpoint, {store.path(lost_step)}, is damaged or missing. {instead}")
    best_rank = None if best_step is None else ranks[best_step]
    return progress.with_best(best_step, best_rank, progress.evaluations_since_best)


def _logged_ranks(
    folder: str, progress: Progress, periods: Sequence[Period], steps: set[int]
) -> dict[int, Rank]:
    """The ranks of those `steps` that the log shows evaluated by the run's present criterion."""
    last_evaluated_step = progress.step - 1 if progress.needs_evaluation else progress.step
    ranks: dict[int, Rank] = {}
    for line in read_lines(folder):
        step = line["step"]
        if (
            not history.chooses_best(periods, line)
            or step > last_evaluated_step
            or step not in steps
        ):
            continue
        period = history.period_of_evaluation(periods, step)
        if period.best_criterion == progress.best_criterion:
            rank = Monitor.parse(period.monitor).rank(line)
            ranks[step] = max(rank, ranks.get(step, rank))
    return ranks
