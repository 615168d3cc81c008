"""The host's outer loop: train, log, evaluate, save, stop. Hooks follow each.

The devices train on while the log and checkpoints are written, and an evaluation is summed up.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from data_io.base.console import say
from trainer.cluster.signals import StopRequest
from trainer.cluster.strategy import Cluster
from trainer.engine.background import Errand
from trainer.engine.hooks import END, EVALUATION, LOOP, SAVE, Hooks
from trainer.engine.loop_schedule import Timetable
from trainer.engine.profiling import Profiler
from trainer.engine.run_log import RunLog
from trainer.engine.runners import Evaluation, Evaluator, Rows, Trainer
from trainer.engine.saving import Saver, Snapshot
from trainer.errors import Diverged, Stopped
from trainer.monitor import Monitor
from trainer.store.checkpoints import Progress


@dataclasses.dataclass(frozen=True)
class Stretch:
    """What one loop on the devices came to."""

    step: int  # Its last.
    figures: Mapping[str, float]
    seconds: float


@dataclasses.dataclass(kw_only=True)
class Loop:
    timetable: Timetable
    monitor: Monitor
    cluster: Cluster
    trainer: Trainer
    evaluator: Evaluator | None
    saver: Saver
    log: RunLog
    profiler: Profiler
    hooks: Hooks
    progress: Progress
    best: Evaluation | None = None  # If it was made in this process.
    _figures: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # The newest.
    # The loop that ran while the step before it was scored, or its error. It is not yet logged.
    _ahead: Stretch | Exception | None = None
    _scored_step: int | None = None
    _failure: Exception | None = None  # Of a hook. It is raised once the run is saved.

    def run(self, stop: StopRequest) -> None:
        timetable, saved_at = self.timetable, time.monotonic()
        self.saver.state.adjust_rates(self.progress.rates)
        with self.saver.finishing():
            while not self.finished:
                if not self.progress.unscored:
                    self._accept(self._ahead or self._train())
                snapshot = None
                if self.evaluator and self.progress.unscored:
                    # Taken first, so that it can be saved whatever becomes of the variables.
                    snapshot = self.saver.snapshot(self.progress.step)
                    with self._saving_on_failure(snapshot):
                        self._evaluate(self.evaluator, stop)
                self.saver.check()
                overdue = timetable.is_save_overdue(time.monotonic() - saved_at)
                signal, overdue = self.cluster.exchange([stop.signal, overdue]).max(axis=0)
                if timetable.saves(self.progress) or overdue or signal or self._failure:
                    self.saver.save(self.progress, snapshot)
                    self._after_saving(SAVE, self._figures)
                    saved_at = time.monotonic()
                if signal and not self.finished:
                    self._stop(int(signal))

    def end(self, figures: Mapping[str, Any]) -> None:
        """Once the best weights are in the model, whose `figures` these are."""
        self._after_saving(END, figures)
        self.log.flush()

    @property
    def finished(self) -> bool:
        return self.timetable.is_over(self.progress) and not self.progress.unscored

    def _train(self) -> Stretch:
        done = self.progress.step
        step = self.timetable.next_pause(done)
        with self.profiler.around(done + 1, step):
            started = time.monotonic()
            figures = self.trainer.train(tf.constant(step - done))
            return Stretch(step, figures, time.monotonic() - started)

    def _accept(self, stretch: Stretch | Exception) -> None:
        if isinstance(stretch, Exception):
            raise stretch
        step, count, self._ahead = stretch.step, stretch.step - self.progress.step, None
        self._require_finite_steps()
        if self.saver.state.loss_scale.skips_every_update(step, step == self.timetable.total_steps):
            what = f"The gradients are not finite at step {step}, so float16 skips every update"
            raise self.saver.diverged(what, step)
        progress = dataclasses.replace(self.progress, step=step, stopped_of=None)
        is_due = self.evaluator is not None and self.timetable.evaluates(progress)
        self.progress = dataclasses.replace(progress, unscored=is_due)
        examples = count * self.timetable.settings.global_batch_size
        self.log.train(
            step, stretch.figures, examples, stretch.seconds, self.trainer.seconds_waited
        )
        self._call_hooks(LOOP, stretch.figures)

    def _require_finite_steps(self) -> None:
        """A gradient that is not finite spoils the next step's loss, so the first is the cause."""
        loss, gradient = self.trainer.first_bad_loss, self.trainer.first_bad_gradient
        if gradient and (not loss or gradient < loss):
            raise self.saver.diverged(f"The gradient is not finite at step {gradient}", gradient)
        if loss:
            raise self.saver.diverged(f"The loss is not finite at step {loss}", loss)

    def _evaluate(self, evaluator: Evaluator, stop: StopRequest) -> None:
        """Leaves the step unscored if a stop comes first. The next start then begins here."""
        parts: list[Rows] = []
        step = self.progress.step
        with contextlib.closing(evaluator.loops()) as loops:
            while not (is_cut := self._on_any_worker(stop.signal)) and (part := next(loops, None)):
                parts.append(part)
        if is_cut:
            return
        evaluation = stop.unless_signalled(self._summing_up(evaluator, parts))
        if self._on_any_worker(evaluation is None) or evaluation is None:
            return
        if evaluation.not_finite == evaluation.figures["examples"] > 1:
            raise self.saver.diverged(f"The validation loss is not finite at step {step}", step)
        rank = self.monitor.rank({"step": step, **evaluation.require_finite().figures})
        self.progress = self.progress.after_evaluation(rank)
        if is_best := self.progress.best_step == step:
            self.best = evaluation
        self.log.validation(step, evaluation.figures, is_best)
        self._scored_step = step
        self._call_hooks(EVALUATION, evaluation.figures)

    def _summing_up(self, evaluator: Evaluator, parts: list[Rows]) -> Callable[[], Evaluation]:
        """Trains the next loop meanwhile, if no result could change that loop.

        If the run then stops, that loop is dropped: the snapshot is of the step before it.
        """
        is_last = self.timetable.is_over(self.progress)
        if is_last or not evaluator.summarizes_apart or self._on_any_worker(bool(self.hooks.named)):
            return lambda: evaluator.summarize(parts)

        def summarize() -> Evaluation:
            with self.cluster.on_this_machine():
                return evaluator.summarize(parts)

        errand = Errand(summarize)
        try:
            self._ahead = self._train()
        except Exception as error:
            self._ahead = error
        return errand.result

    def _call_hooks(self, kind: str, figures: Mapping[str, Any]) -> None:
        before, self._figures = self.progress, figures
        self.progress, failure = self.hooks.call(kind, before, figures)
        self._failure = self._failure or failure
        is_stopped = self.progress.stopped_of != before.stopped_of and kind != END
        if is_stopped and self.evaluator and self._scored_step != before.step:
            self.progress = dataclasses.replace(self.progress, unscored=True)

    def _after_saving(self, kind: str, figures: Mapping[str, Any]) -> None:
        saved = self.progress
        if self.hooks.hear_of(kind):  # Such a hook may look for the checkpoint.
            self.saver.wait()
        self._call_hooks(kind, figures)
        if self.progress != saved:
            self.saver.amend(self.progress)
        if self._failure:
            self.saver.wait()
            self.cluster.exchange([0])  # No worker leaves before the chief has saved.
            say(f"Saved at step {saved.step:,}. Mend the hook, and run the command again.")
            raise self._failure

    def _on_any_worker(self, condition: int) -> bool:
        return bool(self.cluster.exchange([condition]).any())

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

    def _stop(self, signal: int) -> None:
        self.saver.wait()
        self.cluster.exchange([0])  # No worker leaves before the chief has saved.
        self.log.flush()
        say(f"Saved at step {self.progress.step:,} and stopped. Run the same command to carry on.")
        raise Stopped(signal)
