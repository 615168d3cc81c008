"""Checkpoints: TensorFlow's checksummed bundles of named tensors, written whole or not at all.

They are written from plain values, not by `tf.train.Checkpoint`. So only the chief need save, the
names do not depend on the topology or the Keras version, and a restore must match exactly.
"""

import contextlib
import dataclasses
import os
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import tensorflow as tf

from data_io.base.console import say
from data_io.base.errors import UserError, abridged
from data_io.storage import files
from data_io.storage.failures import reaching_through_tensorflow
from trainer.model.network import Network
from trainer.store.progress import CHECKPOINT_VERSION, Progress
from trainer.store.record import RECORD

__all__ = ["CHECKPOINT_VERSION", "Checkpoint", "Checkpoints", "Damaged", "Progress", "assign"]

Values = Mapping[str, np.ndarray]
WEIGHTS, AVERAGES, PROOF = "model/", "average/", "proof/"  # How their tensors' names start.
_PROGRESS, _PROGRESS_BYTES = "progress", 1 << 16  # It is the first tensor in the data file.
_DATA, _INDEX = ".data-00000-of-00001", ".index"
_SUFFIXES = (_DATA, _INDEX)  # The index comes last, and marks it as whole.
# Progress that changed after the save. A checkpoint's two files cannot be replaced at once.
_AMENDMENT = ".progress.json"
_NAME = re.compile(rf"ckpt-(\d+)({'|'.join(map(re.escape, _SUFFIXES))})")
_OUR_START = re.compile(rb'.{5,7}\{"version": \d+, "step": ', re.DOTALL)  # After its length.
_OUR_POINTER = re.compile(rb'model_checkpoint_path: "ckpt-\d+"\n|')


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: str
    progress: Progress
    values: dict[str, np.ndarray]
    proof: Values = dataclasses.field(default_factory=dict)  # Version 1 has none.

    def weights(self) -> dict[str, np.ndarray]:
        """The model's variables as they were evaluated: averaged, if the run keeps averages."""
        return {
            name.removeprefix(prefix): value
            for prefix in (WEIGHTS, AVERAGES)
            for name, value in self.values.items()
            if name.startswith(prefix)
        }

    def load_into(self, network: Network) -> None:
        assign(network.variables, self.weights(), self.path)
        network.step.assign(self.progress.step)
        network.refresh_constants()


class Damaged(Exception):
    pass


def _damage(path: str, cause: str) -> Damaged:
    return Damaged(f"The checkpoint {path} is damaged ({cause})")


def _parse(local: str, path: str, only_progress: bool) -> Checkpoint:
    """The checkpoint `path`, from its files at `local`."""
    try:
        reader = tf.compat.v1.train.NewCheckpointReader(local)
        progress = Progress.from_text(reader.get_tensor(_PROGRESS), path)
        names = () if only_progress else reader.get_variable_to_shape_map().keys() - {_PROGRESS}
        values = {name: reader.get_tensor(name) for name in names}
    except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
        raise _damage(path, str(error).splitlines()[0].replace(local, path)) from error
    proof = {n.removeprefix(PROOF): values.pop(n) for n in list(values) if n.startswith(PROOF)}
    return Checkpoint(path, progress, values, proof)


def assign(
    variables: Mapping[str, tf.Variable], values: Mapping[str, np.ndarray], origin: str
) -> None:
    """Fills every variable, and uses every value."""
    shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
    stored = {name: np.shape(value) for name, value in values.items()}
    if differing := sorted(
        n for n in shapes.keys() | stored.keys() if shapes.get(n) != stored.get(n)
    ):
        changes = (f"{n} (saved: {stored.get(n)}, now: {shapes.get(n)})" for n in differing)
        raise UserError(
            f"{origin} does not fit this model and optimizer: {abridged(changes, 3)}. "
            "Restore the earlier settings, or use a new model_dir."
        )
    for name, variable in variables.items():
        variable.assign(values[name])


def locate(path: str) -> tuple[str, str]:
    """A run's folder and which checkpoint, from a path to that folder or to a checkpoint in it."""
    inside = re.fullmatch(r"(.+)/checkpoints(?:/ckpt-(\d+)(?:\.index)?)?", path)
    if inside and files.exists(os.path.join(inside[1], RECORD)):
        return inside[1], inside[2] or "best"
    return path, "best"


class Checkpoints:
    def __init__(self, model_dir: str) -> None:
        self.folder = os.path.join(model_dir, "checkpoints")
        self._pointer = os.path.join(self.folder, "checkpoint")

    def steps(self) -> list[int]:
        return sorted(step for step, suffix in self._files() if suffix == _INDEX)

    def _files(self) -> list[tuple[int, str]]:
        matches = map(_NAME.fullmatch, files.list_names(self.folder))
        return [(int(match[1]), match[2]) for match in matches if match]

    def path(self, step: int) -> str:
        return os.path.join(self.folder, f"ckpt-{step}")

    def read(self, step: int, only_progress: bool = False) -> Checkpoint:
        """Reads every value, which checks every checksum."""
        checkpoint = self._read_files(path := self.path(step), only_progress)
        # Without a sound amendment, the next start just works it out again.
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            amended = Progress.from_text(files.read_bytes(path + _AMENDMENT), path)
            return dataclasses.replace(checkpoint, progress=amended)
        return checkpoint

    def _read_files(self, path: str, only_progress: bool) -> Checkpoint:
        """TensorFlow's reader reports failing storage as it does damage.

        So only a private copy, which was fetched without a failure, can show damage.
        """
        if files.is_local(path):
            with contextlib.suppress(Damaged):
                return _parse(path, path, only_progress)
        with tempfile.TemporaryDirectory() as folder:
            copy = os.path.join(folder, "ckpt")
            try:
                files.fetch(path + _INDEX, copy + _INDEX)
                if only_progress:
                    start = files.read_range(path + _DATA, 0, _PROGRESS_BYTES)
                    files.write_atomically(copy + _DATA, start)
                else:
                    files.fetch(path + _DATA, copy + _DATA)
            except FileNotFoundError as error:
                raise _damage(path, f"{error.filename} is missing") from error
            return _parse(copy, path, only_progress)

    def newest(self) -> Checkpoint | None:
        """The newest that is sound. None only if there is none at all."""
        for step in reversed(steps := self.steps()):
            try:
                return self.read(step)
            except Damaged as damage:
                if step == steps[0]:
                    raise UserError(
                        f"{damage}, and there is no earlier one. Restore it, or delete "
                        f"{self.folder} to start again."
                    ) from damage
                say(f"{damage}. Using the one before.")
        return None

    def sound(self, step: int) -> Checkpoint | None:
        with contextlib.suppress(Damaged):
            return self.read(step)
        return None

    def choose(self, which: str | int, fix: str | None = None) -> Checkpoint:
        """'best' (the newest, if nothing was evaluated), 'latest', or a step."""
        if (newest := self.newest()) is None:
            raise UserError(
                f"{self.folder} holds no checkpoint. Train first, or check --model_dir."
            )
        step = {"best": newest.progress.best_step, "latest": None}.get(str(which), which)
        if step in (None, newest.progress.step):
            return newest
        options = fix or f"Pass --checkpoint with one of: latest, {abridged(self.steps())}."
        if not str(step).isdecimal() or int(str(step)) not in self.steps():
            raise UserError(f"{self.folder} has no checkpoint '{step}'. {options}")
        try:
            return self.read(int(str(step)))
        except Damaged as damage:
            raise UserError(f"{damage}. {options}") from damage

    def save(self, progress: Progress, values: Mapping[str, np.ndarray], keep: int) -> None:
        """Deletes old checkpoints only once the new one is safely on the disk."""
        if progress.step in self.steps():  # The run resumed here, and has the same values still.
            self.amend(progress)
        else:
            self._write(self.path(progress.step), {_PROGRESS: progress.to_text(), **values})
        files.sync(self.folder)
        self._prune(keep)
        self._point_to(progress.step)

    def amend(self, progress: Progress) -> None:
        files.write_atomically(self.path(progress.step) + _AMENDMENT, progress.to_text())

    def _write(self, path: str, tensors: Mapping[str, object]) -> None:
        files.remove(path + _AMENDMENT)
        with files.scratch_beside(self.folder) as scratch:
            with reaching_through_tensorflow(path), tf.device("CPU:0"):
                tf.raw_ops.SaveV2(
                    prefix=f"{scratch}ckpt",
                    tensor_names=list(tensors),
                    shape_and_slices=[""] * len(tensors),
                    tensors=[tf.constant(value) for value in tensors.values()],
                )
            for suffix in _SUFFIXES:
                files.publish(f"{scratch}ckpt{suffix}", path + suffix)

    def set_aside_after(self, step: int) -> None:
        """Renames damaged checkpoints that a resume passed over, and clears half-written ones."""
        files.remove_partial(self.folder)
        for later in (other for other in self.steps() if other > step):
            for name in (self.path(later) + suffix for suffix in reversed(_SUFFIXES)):
                if files.exists(name):
                    files.rename(name, f"{name}.damaged")
        if step:
            self._point_to(step)

    def _point_to(self, step: int) -> None:
        """Lets `tf.train.latest_checkpoint` work. Lockstep itself goes by the files' names."""
        files.write_atomically(self._pointer, f'model_checkpoint_path: "ckpt-{step}"\n')

    def _prune(self, keep: int) -> None:
        kept = set(self.steps()[-keep:])
        for step in list(kept):  # A resume may fall back to any of them, and then needs its best.
            with contextlib.suppress(Damaged):
                kept.update(self.read(step, only_progress=True).progress.steps_to_keep)
        for step in sorted({step for step, _ in self._files()} - kept):
            if self._is_ours(step):  # The data file tells, so it goes last.
                for suffix in (_INDEX, _AMENDMENT, _DATA):
                    files.remove(self.path(step) + suffix)

    def _is_ours(self, step: int) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(_OUR_START.match(files.read_range(self.path(step) + _DATA, 0, 64)))
        return False

    def foreign_files(self, logged_steps: Collection[int]) -> Iterator[str]:
        """Files that are named as ours would be. A damaged one of ours is known by the log."""
        found = self._files()
        for step, suffix in found:
            is_logged = step in logged_steps and (step, _INDEX) in found
            if not is_logged and not self._is_ours(step):
                yield self.path(step) + suffix
        if files.exists(self._pointer) and not _OUR_POINTER.fullmatch(
            files.read_bytes(self._pointer)
        ):
            yield self._pointer
