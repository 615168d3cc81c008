"""Writes checkpoints in the background, while training goes on.

One is written at a time, and never one with a value that is not finite. Until a new checkpoint is
whole, the one before it stands.
"""

import base64
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import numpy as np

from data_io.base.console import say
from data_io.base.errors import StorageError
from data_io.storage import files
from trainer.cluster import workers
from trainer.cluster.coordination import Cluster
from trainer.engine import background
from trainer.engine.input.resumable_iterator import ResumableIterator
from trainer.engine.run_log import RunLog
from trainer.engine.spikes.divergence import Divergence
from trainer.engine.state import TrainState
from trainer.errors import Diverged
from trainer.model.reference_outputs import ModelProbe, ReferenceOutputs
from trainer.store import bundles
from trainer.store.bundles import Block, Piece, Region
from trainer.store.checkpoints import AVERAGES, REFERENCE_OUTPUTS, WEIGHTS, Checkpoints, Values
from trainer.store.iterator_states import IteratorState, IteratorStates
from trainer.store.progress import Progress
from trainer.store.run_folder import replay_advice
from trainer.store.time_spent import Activity

_MAX_BYTES_PROBED_LATER = 256 << 20  # It takes another copy of the weights.


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The state after one step. Later steps leave it as it is."""

    pieces: list[Piece]  # Those that the chief is to write.
    written_indexes: list[bytes]  # Of the pieces that hold sharded workers' slices.
    get_reference_outputs: Callable[[], ReferenceOutputs]
    iterator_state: IteratorState | None


@dataclasses.dataclass
class Saver:
    """The chief writes the checkpoint, and each worker its slices and its iterator's state."""

    state: TrainState
    model_dir: str
    keep: int  # How many of the newest checkpoints to keep.
    cluster: Cluster
    probe: ModelProbe
    log: RunLog
    iterator: ResumableIterator | None = None
    _writing: Future[None] | None = None

    def snapshot(self, step: int) -> Snapshot:
        """Takes the present state, which is that after `step`. Every worker must call this.

        Raises:
            Diverged: If a variable that training changes is not finite.
        """
        values = self.state.values()
        changing_names = values.keys() - self.state.constant_names  # A mask may hold infinities.
        is_finite = all(_is_finite(values[name]) for name in changing_names)
        if not self.cluster.exchange([is_finite]).all():
            raise self.diverged(Divergence(f"The weights are not finite after step {step}", step))
        iterator_state = self.iterator.state() if self.iterator else None
        get_reference_outputs = self._reference_outputs(values, step)

        regions = self.state.regions if self.cluster.workers > 1 else {}
        own_slices = {name: values.pop(name) for name in regions}
        pieces = bundles.cut_into_pieces(values, {})
        indexes = self._write_own_slices(step, own_slices, len(pieces)) if own_slices else []
        return Snapshot(pieces, indexes, get_reference_outputs, iterator_state)

    def save(self, progress: Progress, snapshot: Snapshot | None = None) -> None:
        """Begins to save `snapshot`, or the present state. `wait` raises any failure."""
        self.wait()
        snapshot = snapshot or self.snapshot(progress.step)
        if self.cluster.is_chief or snapshot.iterator_state:
            self._writing = background.start(functools.partial(self._write, progress, snapshot))

    def amend(self, progress: Progress) -> None:
        """Replaces the `Progress` in the checkpoint of its step."""
        self.wait()
        if self.cluster.is_chief:
            self.log.try_flush()
            Checkpoints(self.model_dir).amend(progress)

    def wait(self) -> None:
        """Waits for the save that is under way, and raises its failure."""
        writing = self._writing
        self._writing = None
        if writing:
            with self.log.spending(Activity.SAVING):
                writing.result()

    def raise_if_failed(self) -> None:
        """Raises the failure of a save that has ended, without waiting for one that has not."""
        if self._writing and self._writing.done():
            self.wait()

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

    def diverged(self, divergence: Divergence) -> Diverged:
        """The error that ends the run, which also names the last good checkpoint."""
        self.wait()
        saved_steps = Checkpoints(self.model_dir).steps()
        fallback = "Nothing was saved."
        if saved_steps:
            fallback = f"The last good checkpoint is of step {saved_steps[-1]}."
        cause, step, fix = divergence
        return Diverged(f"{cause}. {fallback} {fix} {replay_advice(self.model_dir, step)}")

    def _reference_outputs(self, values: Values, step: int) -> Callable[[], ReferenceOutputs]:
        weights = {
            name: values.get(AVERAGES + name, values[WEIGHTS + name])
            for name in self.state.network.variables
        }
        is_small = sum(weight.nbytes for weight in weights.values()) <= _MAX_BYTES_PROBED_LATER
        if self.cluster.device == "CPU" and self.cluster.replicas == 1 and is_small:
            # Here a forward pass takes longer than the rest of a save, so it is left for later.
            return functools.partial(self._detached_probe, weights, step)
        with self.state.averaged():
            reference_outputs = self.probe.compute()
        return lambda: reference_outputs

    def _write_own_slices(self, step: int, slices: Values, chiefs_piece_count: int) -> list[bytes]:
        """All workers write at once, and now, since they cannot talk while the devices train.

        Returns the indexes of all of their pieces. These count for nothing until the chief saves.
        """
        cluster = self.cluster
        store = Checkpoints(self.model_dir)
        self.wait()
        if cluster.is_chief:
            store.remove_unfinished()
        is_saved = cluster.is_chief and step in store.steps()  # The run resumed here.
        pieces = bundles.cut_into_pieces(slices, self.state.regions)
        counts, is_saved = cluster.exchange([len(pieces), is_saved], has_deadline=False).T
        if is_saved.any():
            return []
        first_number = chiefs_piece_count + counts[: cluster.index].sum()
        indexes = store.write_pieces(step, pieces, first_number, chiefs_piece_count + counts.sum())
        files.sync(store.folder)
        cluster.barrier()
        by_worker = workers.from_all(cluster, [base64.b64encode(each).decode() for each in indexes])
        return [base64.b64decode(index) for indexes in by_worker for index in indexes]

    @functools.cached_property
    def _detached_probe(self) -> Callable[[Values, int], ReferenceOutputs]:
        return self.probe.detached()

    def _write(self, progress: Progress, snapshot: Snapshot) -> None:
        if self.cluster.is_chief:
            self._write_checkpoint(progress, snapshot)
        if snapshot.iterator_state:
            # Without it a resume only takes longer, so a failure is no reason to end the run.
            with contextlib.suppress(StorageError, OSError):
                states = IteratorStates(self.model_dir)
                states.save(progress.step, self.cluster.index, snapshot.iterator_state)

    def _write_checkpoint(self, progress: Progress, snapshot: Snapshot) -> None:
        with self.cluster.on_this_machine():
            reference_outputs = [
                Block(REFERENCE_OUTPUTS + name, Region.whole(outputs.shape), outputs)
                for name, outputs in snapshot.get_reference_outputs().items()
            ]
            first, *others = snapshot.pieces
            pieces = [first + reference_outputs, *others]
            self.log.try_flush()  # First, or a kill would leave a checkpoint ahead of the log.
            Checkpoints(self.model_dir).save(progress, pieces, self.keep, snapshot.written_indexes)
            self.log.try_flush()  # This does nothing unless the first failed.


def _is_finite(values: np.ndarray) -> bool:
    """A NaN or an infinity shows in the extremes, which take no array of the same size to find."""
    return bool(np.isfinite(values.min(initial=0)) and np.isfinite(values.max(initial=0)))
