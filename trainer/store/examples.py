"""trained_on.npz: which examples a run trains on and holds out, wherever its data may move."""

import contextlib
import dataclasses
import os
import zipfile

import numpy as np

from data_io.sources import digests
from data_io.sources.source import Source
from data_io.storage import files, spill

EXAMPLES = "trained_on.npz"


@dataclasses.dataclass(frozen=True)
class RunExamples:
    """A run's examples, known by their content. The fields are the arrays of the file."""

    trained: np.ndarray  # The sorted digests of the training examples.
    held: np.ndarray  # The indexes of the examples that were held out for validation.
    held_from: str  # A digest of the data and the fraction from which those were chosen.

    def count_in(self, source: Source) -> int:
        """How many of the source's examples the run has trained on."""
        return int(digests.isin_sorted(source.digests(), self.trained).sum())

    def with_those_of(self, origin: "RunExamples | None") -> "RunExamples":
        """Adds the training examples of the run whose weights this one starts from."""
        if origin is None:
            return self
        return dataclasses.replace(self, trained=spill.distinct(self.trained, origin.trained))

    def save(self, model_dir: str) -> None:
        path = os.path.join(model_dir, EXAMPLES)
        with files.staged(path) as scratch, files.open_binary(scratch, "wb") as file:
            np.savez(file, **vars(self))

    @classmethod
    def load(cls, model_dir: str) -> "RunExamples | None":
        """Returns None if the file is missing or damaged. It can be made again from the data."""
        path = os.path.join(model_dir, EXAMPLES)
        with (
            contextlib.suppress(OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile),
            files.open_binary(path) as file,
            zipfile.ZipFile(file) as archive,
        ):
            return cls(
                trained=spill.load(archive.open("trained.npy")),
                held=spill.load(archive.open("held.npy")),
                held_from=str(spill.load(archive.open("held_from.npy"))),
            )
        return None
