"""From a run's variables to its checkpoints, which are written while training goes on.

One is written at a time, and nothing that is not finite. Until it is whole, the one before stands.
"""

import contextlib
import dataclasses
import functools
import shlex
from collections.abc import Callable, Iterator

import numpy as np

from data_io.base.console import say
from trainer.cluster.strategy import Cluster
from trainer.engine.background import Errand
from trainer.engine.input.resumable_iterator import ResumableIterator
from trainer.engine.run_log import RunLog
from trainer.engine.state import TrainState
from trainer.errors import Diverged, StorageError
from trainer.model.reference_outputs import Proof, Prover
from trainer.store.checkpoints import AVERAGES, PROOF, WEIGHTS, Checkpoints, Progress, Values
from trainer.store.iterator_states import IteratorState, IteratorStates


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A step's state, which later steps leave as it is."""

    values: Values
    prove: Callable[[], Proof]
    iterator: IteratorState | None


@dataclasses.dataclass
class Saver:
    state: TrainState
    model_dir: str
    keep: int
    cluster: Cluster  # Its chief writes the checkpoint, and each worker its iterator's state.
    prover: Prover
    log: RunLog
    iterator: ResumableIterator | None = None
    _writing: Errand[None] | None = None

    def snapshot(self, step: int) -> Snapshot:
        values = self.state.values()
        if not all(
            np.isfinite(values[name]).all() for name in values.keys() - self.state.constants
        ):
            raise self.diverged(f"The weights are not finite after step {step}", step)
        iterator = self.iterator.state() if self.iterator else None
        if self.cluster.device == "CPU" and self.cluster.replicas == 1:
            # A forward pass takes a moment on an accelerator, but here longer than all the rest.
            weights = {
                name: values.get(AVERAGES + name, values[WEIGHTS + name])
                for name in self.state.network.variables
            }
            return Snapshot(values, functools.partial(self._prove_apart, weights, step), iterator)
        with self.state.averaged():
            proof = self.prover.make()
        return Snapshot(values, lambda: proof, iterator)

    @functools.cached_property
    def _prove_apart(self) -> Callable[[Values, int], Proof]:
        return self.prover.apart()

    def save(self, progress: Progress, snapshot: Snapshot | None = None) -> None:
        """Begins it. A failure is raised by `check` or `wait`."""
        self.wait()
        taken = snapshot or self.snapshot(progress.step)

        def write() -> None:
            if self.cluster.is_chief:
                self._write_checkpoint(progress, taken)
            if taken.iterator:
                # Without it a resume only takes longer, so it is no reason to end the run.
                with contextlib.suppress(StorageError, OSError):
                    states = IteratorStates(self.model_dir)
                    states.save(progress.step, self.cluster.index, taken.iterator)

        if self.cluster.is_chief or taken.iterator:
            self._writing = Errand(write)

    def _write_checkpoint(self, progress: Progress, snapshot: Snapshot) -> None:
        with self.cluster.on_this_machine():
            proof = {PROOF + name: x for name, x in snapshot.prove().items()}
            self.log.try_flush()  # First, or a kill would leave a checkpoint ahead of the log.
            Checkpoints(self.model_dir).save(progress, {**snapshot.values, **proof}, self.keep)
            self.log.try_flush()  # Does nothing unless the first failed.

    def check(self) -> None:
        if self._writing and self._writing.is_over:
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """However the block ends, it does not leave a save half done."""
        try:
            yield
        except BaseException:
            try:
                self.wait()
            except Exception as error:
                say(f"The newest checkpoint could not be saved either: {error}")
            raise
        self.wait()

    def amend(self, progress: Progress) -> None:
        """Of a step that is saved already."""
        self.wait()
        if self.cluster.is_chief:
            self.log.try_flush()
            Checkpoints(self.model_dir).amend(progress)

    def diverged(self, what: str, step: int) -> Diverged:
        """The error to raise, which says what is left to go back to."""
        self.wait()
        kept = "Nothing was saved."
        if saved := Checkpoints(self.model_dir).steps():
            kept = f"The last good checkpoint is of step {saved[-1]}."
        return Diverged(
            f"{what}. {kept} Lower LEARNING_RATE, set Optimization.clip_norm, or look at that "
            f"step's examples: lockstep inspect --model_dir={shlex.quote(self.model_dir)} "
            f"--step={step}"
        )
