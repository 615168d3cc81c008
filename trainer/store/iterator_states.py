"""The state of each worker's tf.data iterator, kept beside the newest checkpoints.

A resume never depends on these files. Without one, it reads the input again up to its place.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import re

from data_io.storage import files

ITERATOR_VERSION = 1
_FILE_NAME = re.compile(r"step-(\d+)-worker-\d+")
_STEPS_KEPT = 2  # The checkpoint of the newest may not be whole yet.


@dataclasses.dataclass(frozen=True)
class IteratorState:
    """A serialized tf.data iterator."""

    pipeline: str  # A digest of what the dataset was made from. The state fits no other.
    start: int  # The `plan.start` that it was made with.
    content: bytes


class IteratorStates:
    """The iterator states in one run's folder."""

    def __init__(self, model_dir: str) -> None:
        self._folder = os.path.join(model_dir, "checkpoints", "iterators")

    def save(self, step: int, worker: int, state: IteratorState) -> None:
        """Writes a line of JSON and then the state, and deletes the states of old steps."""
        header = {
            "version": ITERATOR_VERSION,
            "pipeline": state.pipeline,
            "start": state.start,
            "sha256": hashlib.sha256(state.content).hexdigest(),
        }
        path = self._path(step, worker)
        with files.staged(path) as scratch, files.open_binary(scratch, "wb") as file:
            os.chmod(scratch, 0o600)  # Its buffers hold training examples.
            file.write(json.dumps(header).encode() + b"\n")
            file.write(state.content)
        steps = sorted({saved for saved in self._steps_by_name().values() if saved <= step})
        self._remove(steps[:-_STEPS_KEPT])

    def load(self, step: int, worker: int) -> IteratorState | None:
        """Returns None if the state is missing, damaged, of another version or another user's."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            line, _, content = files.read_bytes(self._path(step, worker)).partition(b"\n")
            header = json.loads(line)
            is_whole = header["sha256"] == hashlib.sha256(content).hexdigest()
            if is_whole and header["version"] == ITERATOR_VERSION:
                return IteratorState(header["pipeline"], header["start"], content)
        return None

    def remove_after(self, step: int) -> None:
        """Deletes the states that a resume from `step` leaves behind, and half-written ones."""
        files.remove_partial(self._folder)
        self._remove([saved for saved in self._steps_by_name().values() if saved > step])

    def _remove(self, steps: list[int]) -> None:
        for name, step in self._steps_by_name().items():
            if step in steps:
                files.remove(os.path.join(self._folder, name))

    def _steps_by_name(self) -> dict[str, int]:
        matches = map(_FILE_NAME.fullmatch, files.list_names(self._folder))
        return {match[0]: int(match[1]) for match in matches if match}

    def _path(self, step: int, worker: int) -> str:
        return os.path.join(self._folder, f"step-{step}-worker-{worker}")
