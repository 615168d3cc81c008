"""Checkpoints: TensorFlow's checksummed bundles of named tensors, written whole or not at all.

They are written from plain values, and not by `tf.train.Checkpoint`. So the names do not depend on
the hardware, the sharding or the Keras version, and a restore must match exactly.
"""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.console import say
from data_io.base.errors import UserError, abridged
from data_io.storage import files
from trainer.model.network import Network
from trainer.store import bundles
from trainer.store.bundles import INDEX, Piece, Region, Selection
from trainer.store.progress import CHECKPOINT_VERSION, Progress
from trainer.store.record import RECORD

Values = Mapping[str, np.ndarray]

# The prefixes of the tensors' names.
WEIGHTS = "model/"
AVERAGES = "average/"
REFERENCE_OUTPUTS = "proof/"

_PROGRESS = "progress"  # It is the first tensor in the first data file...
_PROGRESS_BYTES = 1 << 18  # ...and lies within this many bytes.

_PIECE_HEADER = "piece/"  # Starts each of the other data files, to mark it as Lockstep's.

# A checkpoint's index is written last, and marks the checkpoint as whole. This further file holds
# progress that changed after the save, since the others cannot be replaced at once.
_AMENDMENT = ".progress.json"
_FILE_NAME = re.compile(r"ckpt-(\d+)(\.data-\d{5,}-of-\d{5,}|\.index)")
_FIRST_DATA_FILE = ".data-00000-"

# How Lockstep's own files start. A string tensor has its length and a checksum before it.
_OUR_DATA_START = re.compile(rb'.{5,7}\{"version": \d+, "step": ', re.DOTALL)
_OUR_POINTER = re.compile(rb'model_checkpoint_path: "ckpt-\d+"\n|')


class DamagedCheckpoint(Exception):
    """A checkpoint's files were fetched without a failure, and are not a whole checkpoint."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged ({cause})")


def everything(name: str, shape: tuple[int, ...]) -> Region:
    return Region.whole(shape)


def only_weights(name: str, shape: tuple[int, ...]) -> Region | None:
    """Selects what evaluating and exporting need, which is not the optimizers' state."""
    return Region.whole(shape) if name.startswith((WEIGHTS, AVERAGES)) else None


def nothing(name: str, shape: tuple[int, ...]) -> None:
    """Selects no variable, for a reader that only asks whether a checkpoint is sound."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been checked whole, and of which some variables are in memory."""

    path: str
    progress: Progress
    values: dict[str, np.ndarray]  # By the names of `TrainState.variables`.
    reference_outputs: Values = dataclasses.field(default_factory=dict)

    def weights(self) -> dict[str, np.ndarray]:
        """The model's variables as they were evaluated: averaged, if the run keeps averages."""
        return _with_prefix(self.values, WEIGHTS) | _with_prefix(self.values, AVERAGES)

    def load_into(self, network: Network) -> None:
        """Gives the network these `weights`, and this step."""
        assign_exactly(network.variables, self.weights(), self.path)
        network.step.assign(self.progress.step)
        network.refresh_constants()


class Checkpoints:
    """The checkpoints in one run's folder."""

    def __init__(self, model_dir: str) -> None:
        self.folder = os.path.join(model_dir, "checkpoints")
        self._pointer_path = os.path.join(self.folder, "checkpoint")

    def steps(self) -> list[int]:
        """The steps of all checkpoints that were written to their end, in rising order."""
        return sorted(step for step, suffix in self._files() if suffix == INDEX)

    def path(self, step: int) -> str:
        """The prefix of the checkpoint's files."""
        return os.path.join(self.folder, f"ckpt-{step}")

    def copy_to(self, other: "Checkpoints", step: int) -> None:
        """Copies a checkpoint, as it is, into a folder on this machine."""
        files.make_folder(other.folder)
        amendment = [_AMENDMENT] if files.exists(self.path(step) + _AMENDMENT) else []
        for suffix in (*self._data_suffixes(step), *amendment, INDEX):
            files.fetch(self.path(step) + suffix, other.path(step) + suffix)

    def _files(self) -> list[tuple[int, str]]:
        """The step and the suffix of each data file and index."""
        matches = map(_FILE_NAME.fullmatch, files.list_names(self.folder))
        return [(int(match[1]), match[2]) for match in matches if match]

    def _data_suffixes(self, step: int) -> list[str]:
        return [suffix for other, suffix in self._files() if other == step and suffix != INDEX]

    # Reading.

    def read(self, step: int, select: Selection | None = everything) -> Checkpoint:
        """Checks every checksum, and keeps what `select` chooses. With None, reads only `progress`.

        Raises:
            DamagedCheckpoint: If it cannot be read, though the storage works.
        """
        path = self.path(step)
        checkpoint = self._read_bundle(step, select)
        # If the amendment is missing or damaged, the next start works it out again.
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            amended = Progress.from_text(files.read_bytes(path + _AMENDMENT), path)
            return dataclasses.replace(checkpoint, progress=amended)
        return checkpoint

    def read_progress(self, step: int) -> Progress:
        """Reads no variable, and so does not show that the checkpoint is sound."""
        return self.read(step, select=None).progress

    def is_sound(self, step: int) -> bool:
        with contextlib.suppress(DamagedCheckpoint):
            return bool(self.read(step, nothing))
        return False

    def newest(self, select: Selection = everything) -> Checkpoint | None:
        """The newest that is not damaged. None only if there is no checkpoint at all.

        Raises:
            UserError: If all are damaged.
        """
        steps = self.steps()
        for step in reversed(steps):
            try:
                return self.read(step, select)
            except DamagedCheckpoint as damage:
                if step == steps[0]:
                    raise UserError(
                        f"{damage}, and there is no earlier one. Restore it, or delete "
                        f"{self.folder} to start again."
                    ) from damage
                say(f"{damage}. Using the one before.")
        return None

    def choose(
        self, which: str | int, fix: str | None = None, select: Selection = only_weights
    ) -> Checkpoint:
        """Reads the checkpoint that a user has asked for.

        Args:
            which: 'best', 'latest' or a step. If nothing was evaluated, the best is the latest.
            fix: What to advise if it cannot be read. By default, to pass another --checkpoint.
            select: What to keep in memory.

        Raises:
            UserError: If it is missing or damaged.
        """
        newest = self.newest(select)
        if newest is None:
            raise UserError(
                f"{self.folder} holds no checkpoint. Train first, or check --model_dir."
            )
        step = newest.progress.best_step if which == "best" else which
        if step in (None, "latest", newest.progress.step):
            return newest
        del newest  # Or two would be in memory.

        fix = fix or f"Pass --checkpoint with one of: latest, {abridged(self.steps())}."
        step_text = str(step)
        if not step_text.isdecimal() or int(step_text) not in self.steps():
            raise UserError(f"{self.folder} has no checkpoint '{step}'. {fix}")
        try:
            return self.read(int(step_text), select)
        except DamagedCheckpoint as damage:
            raise UserError(f"{damage}. {fix}") from damage

    def _read_bundle(self, step: int, select: Selection | None) -> Checkpoint:
        """TensorFlow's reader reports failing storage just as it reports damage.

        So only a private copy, which was fetched without a failure, can show that there is damage.
        """
        path = self.path(step)
        if files.is_local(path):
            with contextlib.suppress(DamagedCheckpoint):
                return _parse_bundle(path, path, select)
        with files.scratch_folder() as folder:
            copy = os.path.join(folder, "ckpt")
            try:
                files.fetch(path + INDEX, copy + INDEX)
                for suffix in self._data_suffixes(step):
                    if select:
                        files.fetch(path + suffix, copy + suffix)
                    elif suffix.startswith(_FIRST_DATA_FILE):
                        start = files.read_range(path + suffix, 0, _PROGRESS_BYTES)
                        files.write_atomically(copy + suffix, start)
            except FileNotFoundError as error:
                raise DamagedCheckpoint(path, f"{error.filename} is missing") from error
            return _parse_bundle(copy, path, select)

    # Writing.

    def write_pieces(
        self, step: int, pieces: Sequence[Piece], first_number: int, count: int
    ) -> list[bytes]:
        """Writes some of the `count` pieces of a checkpoint, and returns their indexes for `save`.

        It is for a worker's slices, which come after the pieces that `save` writes.
        """
        header = json.dumps({"version": CHECKPOINT_VERSION, "step": step})
        return [
            bundles.write_piece(
                self.path(step), number, count, piece, {f"{_PIECE_HEADER}{number}": header}
            )
            for number, piece in enumerate(pieces, first_number)
        ]

    def save(
        self,
        progress: Progress,
        pieces: Sequence[Piece],
        keep: int,
        later_indexes: Sequence[bytes] = (),
    ) -> None:
        """Writes a checkpoint. Once it is safely stored, deletes all but the `keep` newest.

        `later_indexes` are those of the pieces that `write_pieces` has written already.
        """
        step = progress.step
        if step in self.steps():  # The run resumed here, and still has the same values.
            self.amend(progress)
        else:
            path = self.path(step)
            count = len(pieces) + len(later_indexes)
            files.remove(path + _AMENDMENT)
            first = bundles.write_piece(path, 0, count, pieces[0], {_PROGRESS: progress.to_text()})
            others = self.write_pieces(step, pieces[1:], 1, count)
            if count > 1:  # The data files' names must be on the disk before the index's is.
                files.sync(self.folder)
            bundles.write_index(path, [first, *others, *later_indexes])
        files.sync(self.folder)
        self._delete_old(keep)
        self.point_to(progress.step)

    def amend(self, progress: Progress) -> None:
        """Replaces the `Progress` of the checkpoint at its step."""
        files.write_atomically(self.path(progress.step) + _AMENDMENT, progress.to_text())

    def set_aside_after(self, step: int) -> None:
        """Renames the damaged checkpoints that a resume passed over, and clears partial ones."""
        files.remove_partial(self.folder)
        for later_step in [other for other in self.steps() if other > step]:
            for suffix in (INDEX, *self._data_suffixes(later_step)):
                path = self.path(later_step) + suffix
                files.rename(path, f"{path}.damaged")
        self.remove_unfinished()
        if step:
            self.point_to(step)

    def remove_unfinished(self) -> None:
        """Deletes the pieces of checkpoints that got no index. Nothing may be writing any."""
        self._delete({step for step, _ in self._files()} - set(self.steps()))

    def point_to(self, step: int) -> None:
        """Lets `tf.train.latest_checkpoint` work. Lockstep itself goes by the files' names."""
        files.write_atomically(self._pointer_path, f'model_checkpoint_path: "ckpt-{step}"\n')

    def _delete_old(self, keep: int) -> None:
        newest_steps = self.steps()[-keep:]
        kept_steps = set(newest_steps)
        for step in newest_steps:  # A resume may fall back to any of them, and then needs its best.
            with contextlib.suppress(DamagedCheckpoint):
                kept_steps.update(self.read_progress(step).steps_to_keep)
        self._delete(step for step, _ in self._files() if step not in kept_steps)

    def _delete(self, steps: Iterable[int]) -> None:
        for step in sorted(set(steps)):
            if self._is_ours(step):  # The data files show that, so they go last.
                for suffix in (INDEX, _AMENDMENT, *self._data_suffixes(step)):
                    files.remove(self.path(step) + suffix)

    # Telling Lockstep's files from a user's.

    def foreign_files(self, logged_steps: Collection[int]) -> Iterator[str]:
        """The files that are named like a run's checkpoints, and that Lockstep did not write.

        A checkpoint too damaged to recognise is Lockstep's if the run's log has its step.
        """
        checkpoint_files = self._files()
        for step, suffix in dict(reversed(checkpoint_files)).items():  # One file of each step.
            is_logged = step in logged_steps and (step, INDEX) in checkpoint_files
            if not is_logged and not self._is_ours(step):
                yield self.path(step) + suffix
        pointer = self._pointer_path
        if files.exists(pointer) and not _OUR_POINTER.fullmatch(files.read_bytes(pointer)):
            yield pointer

    def _is_ours(self, step: int) -> bool:
        with contextlib.suppress(FileNotFoundError):
            for suffix in self._data_suffixes(step)[:1]:
                return bool(
                    _OUR_DATA_START.match(files.read_range(self.path(step) + suffix, 0, 64))
                )
        return False


def assign_exactly(variables: Mapping[str, Any], values: Values, origin: str) -> None:
    """Assigns each value to the variable of its name.

    Raises:
        UserError: Unless every variable gets a value of its shape, and every value is used.
    """
    shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
    saved_shapes = {name: np.shape(value) for name, value in values.items()}
    mismatches = [
        f"{name} (saved: {saved_shapes.get(name)}, now: {shapes.get(name)})"
        for name in sorted(shapes.keys() | saved_shapes.keys())
        if shapes.get(name) != saved_shapes.get(name)
    ]
    if mismatches:
        raise UserError(
            f"{origin} does not fit this model and optimizer: {abridged(mismatches, 3)}. "
            "Restore the earlier settings, or use a new model_dir."
        )
    for name, variable in variables.items():
        bundles.assign(variable, values[name])


def locate(path: str) -> tuple[str, str]:
    """Splits a path to a run or to one of its checkpoints into the folder and the checkpoint."""
    match = re.fullmatch(r"(?P<folder>.+)/checkpoints(/ckpt-(?P<step>\d+)(\.index)?)?", path)
    if match and files.exists(os.path.join(match["folder"], RECORD)):
        return match["folder"], match["step"] or "best"
    return path, "best"


def _parse_bundle(local_path: str, path: str, select: Selection | None) -> Checkpoint:
    """Reads the checkpoint `path` from its copy at `local_path`."""

    def select_with_reference_outputs(name: str, shape: tuple[int, ...]) -> Region | None:
        if name.startswith(REFERENCE_OUTPUTS):
            return Region.whole(shape)
        is_variable = name != _PROGRESS and not name.startswith(_PIECE_HEADER)
        return select(name, shape) if select and is_variable else None

    try:
        reader = tf.compat.v1.train.NewCheckpointReader(local_path)
        progress = Progress.from_text(reader.get_tensor(_PROGRESS), path)
        tensors = bundles.read(local_path, select_with_reference_outputs) if select else {}
    except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
        cause = str(error).splitlines()[0].replace(local_path, path)
        raise DamagedCheckpoint(path, cause) from error
    values = {
        name: tensor for name, tensor in tensors.items() if not name.startswith(REFERENCE_OUTPUTS)
    }
    return Checkpoint(path, progress, values, _with_prefix(tensors, REFERENCE_OUTPUTS))


def _with_prefix(values: Values, prefix: str) -> dict[str, np.ndarray]:
    """The values whose names start with `prefix`, by the rest of their names."""
    return {
        name.removeprefix(prefix): value
        for name, value in values.items()
        if name.startswith(prefix)
    }
