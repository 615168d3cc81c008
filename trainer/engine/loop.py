"""The host's loop: train, log, evaluate, save. Users' hooks are called after each.

That order is what makes a run survive a crash: a checkpoint is never ahead of the log, and it
says whether its step still has to be evaluated.
"""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import tensorflow as tf

from data_io.base.console import say
from trainer import validation_sets
from trainer.cluster.coordination import Cluster
from trainer.cluster.signals import StopRequest
from trainer.engine import background
from trainer.engine.evaluation.aggregation import Evaluation
from trainer.engine.evaluation.eval_step import EvalOutput
from trainer.engine.hooks.calls import HookRunner
from trainer.engine.hooks.events import END, EVALUATION, LOOP, SAVE, START
from trainer.engine.loop_schedule import LoopSchedule
from trainer.engine.performance import worker_usage
from trainer.engine.performance.profiling import Profiler
from trainer.engine.run_log import LoopSeconds, RunLog
from trainer.engine.runners import Evaluator, Trainer
from trainer.engine.saving import Saver, Snapshot
from trainer.engine.spikes.divergence import Divergence, DivergenceDetector, count_skips_in_a_row
from trainer.engine.step_table import LoopSummary
from trainer.errors import Diverged, Stopped
from trainer.monitor import Monitor
from trainer.store import unlogged_steps
from trainer.store.progress import Progress
from trainer.store.time_spent import Activity


@dataclasses.dataclass(frozen=True)
class TrainedSteps:
    """The result of one loop on the devices."""

    last_step: int
    metrics: Mapping[str, Any]
    summary: LoopSummary
    seconds: LoopSeconds


@dataclasses.dataclass(kw_only=True)
class Loop:
    """Takes a run from `progress` to its end, or to a stop. Every worker runs one."""

    schedule: LoopSchedule
    monitor: Monitor
    cluster: Cluster
    trainer: Trainer
    # By the split that the log gives each validation set. The first picks the best checkpoint.
    evaluators: Mapping[str, Evaluator]
    divergence_detector: DivergenceDetector
    saver: Saver
    log: RunLog
    profiler: Profiler
    hooks: HookRunner
    progress: Progress

    best_evaluation: Evaluation | None = None  # Only if this process made it.
    _latest_metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _latest_evaluated_step: int | None = None
    _latest_save_time: float = 0.0
    _trained_ahead: Future[TrainedSteps] | None = None  # See `_summarize`.
    _hook_failure: Exception | None = None  # It is raised once the run is saved.

    def run(self, stop: StopRequest) -> None:
        """Runs until the run is finished, or has reached the schedule's `branch_step`.

        Raises:
            Stopped: After saving, if any worker got a signal.
            Diverged: If a loss, a gradient or a weight is not finite.
        """
        self.saver.state.adjust_rates(self.progress.rates)
        self.hooks.notify(START, self.progress)
        self.cluster.barrier()  # It has no deadline, and a hook may take any time.
        self._latest_save_time = time.monotonic()
        with self.saver.finishing():
            while not (self.finished or self._has_made_its_branch):
                # A resumed run may first owe the evaluation of the step that it was saved at.
                if not self.progress.needs_evaluation:
                    trained = self._take_trained_ahead() or self._train()
                    if divergence := self.divergence_detector.find(trained.summary, self.progress):
                        raise self.saver.diverged(divergence)
                    self._log(trained)

                snapshot = None
                if self.evaluator and self.progress.needs_evaluation:
                    with self.log.spending(Activity.SAVING):
                        snapshot = self.saver.snapshot(self.progress.step)
                    with self._saving_on_failure(snapshot), self.log.spending(Activity.EVALUATING):
                        self._evaluate(stop)

                signal = self._save_if_due(snapshot, stop)
                if signal and not self.finished:
                    self._stop(signal)

    def end(self, best_metrics: Mapping[str, Any]) -> None:
        """Calls the hooks for the last time. Call it once the best weights are in the model."""
        self._call_hooks_after_saving(END, best_metrics)
        self.log.flush()

    @property
    def finished(self) -> bool:
        return self.schedule.is_over(self.progress) and not self.progress.needs_evaluation

    @property
    def evaluator(self) -> Evaluator | None:
        """That of the validation set that picks the best checkpoint."""
        return next(iter(self.evaluators.values()), None)

    @property
    def _has_made_its_branch(self) -> bool:
        progress = self.progress
        return progress.step == self.schedule.branch_step and not progress.needs_evaluation

    # Train.

    def _train(self) -> TrainedSteps:
        steps_done = self.progress.step
        last_step = self.schedule.next_pause(steps_done)
        step_count = last_step - steps_done
        with (
            self.profiler.around(steps_done + 1, last_step),
            self.trainer.running(step_count),
            self.log.spending(Activity.TRAINING),
        ):
            called_at = time.time()  # The clock that the devices read.
            started_at = time.monotonic()
            metrics = self.trainer.train(tf.constant(step_count))
            total = time.monotonic() - started_at
        summary = self.trainer.summary
        before_first_step = min(total, summary.started_at - called_at)
        seconds = LoopSeconds(total, before_first_step, summary.input_wait_seconds)
        return TrainedSteps(last_step, metrics, summary, seconds)

    def _take_trained_ahead(self) -> TrainedSteps | None:
        future = self._trained_ahead
        self._trained_ahead = None
        return future.result() if future else None

    # Log.

    def _log(self, trained: TrainedSteps) -> None:
        """Moves `progress` on to the last of the steps, and reports them."""
        step_count = trained.last_step - self.progress.step
        scheduled_pause = self.schedule.next_scheduled_pause(self.progress.step)
        progress = dataclasses.replace(
            self.progress,
            step=trained.last_step,
            skips_in_a_row=count_skips_in_a_row(trained.summary, self.progress)[trained.last_step],
            stopped_at_length=None,
        )
        needs_evaluation = self.evaluator is not None and self.schedule.is_evaluation_due(progress)
        self.progress = dataclasses.replace(progress, needs_evaluation=needs_evaluation)

        if trained.last_step < scheduled_pause:  # A branch parts here, and does the rest later.
            if self.cluster.is_chief:
                unlogged_steps.save(self.saver.model_dir, trained.summary.to_unlogged())
            return

        examples = step_count * self.schedule.settings.global_batch_size
        usage = worker_usage.gather(self.cluster, trained.summary, step_count, trained.seconds)
        logged = dict(trained.metrics)
        if "skipped_count" in logged:  # Hooks get only numbers.
            steps = trained.summary.steps
            logged["skipped_steps"] = steps.step[steps.is_skipped].tolist()
        speed = self.log.train(trained.last_step, logged, examples, trained.seconds, usage)
        self._call_hooks(LOOP, {**trained.metrics, **speed})

    # Evaluate.

    def _evaluate(self, stop: StopRequest) -> None:
        """If a stop comes first, the step stays unscored, and the next start begins here."""
        evaluations = {}
        # The monitored set comes last, so that training can go on while it is summarized.
        for split, evaluator in reversed(list(self.evaluators.items())):
            outputs = self._run_evaluation_loops(evaluator, stop)
            if outputs is None:
                return
            evaluation = self._summarize(evaluator, outputs, stop)
            if self._on_any_worker(evaluation is None) or evaluation is None:
                return
            self._require_finite(evaluation, is_monitored=evaluator is self.evaluator)
            evaluations[split] = evaluation
        self._log_evaluations(evaluations)

    def _log_evaluations(self, evaluations: Mapping[str, Evaluation]) -> None:
        """Moves `progress` on by the monitored set's score, and reports those of all sets."""
        step = self.progress.step
        monitored = evaluations[next(iter(self.evaluators))]
        rank = self.monitor.rank({"step": step, **monitored.metrics})
        self.progress = self.progress.after_evaluation(rank)
        self._latest_evaluated_step = step
        is_best = self.progress.best_step == step
        if is_best:
            self.best_evaluation = monitored

        figures = dict(monitored.metrics)
        for split in self.evaluators:
            metrics = evaluations[split].metrics
            self.log.validation(step, split, metrics, is_best and evaluations[split] is monitored)
            if set_name := validation_sets.name_of(split):
                figures |= {f"{set_name}/{name}": value for name, value in metrics.items()}
        self._call_hooks(EVALUATION, figures)

    def _require_finite(self, evaluation: Evaluation, is_monitored: bool) -> None:
        # If every example fails, the model is at fault. If only some do, the data is.
        if is_monitored and evaluation.nonfinite_count == evaluation.metrics["examples"] > 1:
            step = self.progress.step
            cause = f"The validation loss is not finite at step {step}"
            raise self.saver.diverged(Divergence(cause, step))
        evaluation.require_finite()

    def _run_evaluation_loops(
        self, evaluator: Evaluator, stop: StopRequest
    ) -> list[EvalOutput] | None:
        """Returns None if any worker gets a signal before the last loop."""
        outputs: list[EvalOutput] = []
        with contextlib.closing(evaluator.loops()) as loops:
            while not self._on_any_worker(bool(stop.signal)):
                output = next(loops, None)
                if output is None:
                    return outputs
                outputs.append(output)
        return None

    def _summarize(
        self, evaluator: Evaluator, outputs: list[EvalOutput], stop: StopRequest
    ) -> Evaluation | None:
        """Computes the metrics on the host. Returns None if a signal comes first.

        The devices train the next loop meanwhile, if no result could change that loop. Should the
        run then stop, that loop is dropped, since the snapshot is of the step before it.
        """
        can_train_ahead = (
            evaluator is self.evaluator
            and not self.schedule.is_over(self.progress)
            and self.progress.step != self.schedule.branch_step
            and evaluator.can_summarize_during_training
            and not self._on_any_worker(bool(self.hooks.by_name))
        )
        if not can_train_ahead:
            return stop.unless_signalled(lambda: evaluator.summarize(outputs))

        def summarize_on_this_machine() -> Evaluation:
            with self.cluster.on_this_machine():
                return evaluator.summarize(outputs)

        evaluation = background.start(summarize_on_this_machine)
        self._trained_ahead = background.run_now(self._train)
        return stop.unless_signalled(evaluation.result)

    @contextlib.contextmanager
    def _saving_on_failure(self, snapshot: Snapshot) -> Iterator[None]:
        """An evaluation that fails is no reason to lose the training before it."""
        before = self.progress
        try:
            yield
        except Diverged:
            raise
        except Exception:
            self.progress = before
            self.saver.save(before, snapshot)
            self.saver.wait()
            say(f"Saved at step {before.step:,}, whose evaluation failed and will be run again.")
            raise

    # Save, and stop.

    def _save_if_due(self, snapshot: Snapshot | None, stop: StopRequest) -> int:
        """Saves if any worker has a reason to. Returns the signal that any has got, or 0."""
        self.saver.raise_if_failed()
        is_overdue = self.schedule.is_save_overdue(time.monotonic() - self._latest_save_time)
        signal, is_overdue = self.cluster.exchange([stop.signal, is_overdue]).max(axis=0)
        if self.schedule.is_save_due(self.progress) or is_overdue or signal or self._hook_failure:
            if self.schedule.is_kept_for_good(self.progress.step):  # A branch needs its best too.
                kept_steps = (self.progress.step, *self.progress.steps_to_keep)
                self.progress = self.progress.keeping(kept_steps)
            with self.log.spending(Activity.SAVING):
                self.saver.save(self.progress, snapshot)
            self._call_hooks_after_saving(SAVE, self._latest_metrics)
            self._latest_save_time = time.monotonic()
        return int(signal)

    def _stop(self, signal: int) -> None:
        self._wait_for_the_chief_to_save()
        self.log.flush()
        say(f"Saved at step {self.progress.step:,} and stopped. Run the same command to carry on.")
        raise Stopped(signal)

    def _wait_for_the_chief_to_save(self) -> None:
        with self.log.spending(Activity.SAVING):
            self.saver.wait()
            self.cluster.barrier()

    def _on_any_worker(self, condition: bool) -> bool:
        return bool(self.cluster.exchange([condition]).any())

    # Hooks.

    def _call_hooks(self, kind: str, metrics: Mapping[str, Any]) -> None:
        before = self.progress
        self._latest_metrics = metrics
        with self.log.spending(Activity.OTHER):
            self.progress, failure = self.hooks.call(kind, before, metrics)
        self._hook_failure = self._hook_failure or failure

        # A run that a hook stops is evaluated at its last step, like any other.
        was_stopped = self.progress.stopped_at_length != before.stopped_at_length and kind != END
        if was_stopped and self.evaluator and self._latest_evaluated_step != before.step:
            self.progress = dataclasses.replace(self.progress, needs_evaluation=True)

    def _call_hooks_after_saving(self, kind: str, metrics: Mapping[str, Any]) -> None:
        saved = self.progress
        if self.hooks.any_listens_to(kind):  # Such a hook may look for the checkpoint.
            self.saver.wait()
        self._call_hooks(kind, metrics)
        if self.progress != saved:
            self.saver.amend(self.progress)
        if self._hook_failure:
            self._wait_for_the_chief_to_save()
            say(f"Saved at step {saved.step:,}. Mend the hook, and run the command again.")
            raise self._hook_failure
