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
class Examples:
    trained: np.ndarray  # The sorted digests of the training data.
    held: np.ndarray  # The indexes that were held out...
    held_from: str  # ...and a digest of the data and the share that they were chosen with.

    def count_in(self, source: Source) -> int:
        """How many of its examples are in the training data."""
        return int(digests.among(source.digests(), self.trained).sum())

    def with_those_of(self, origin: "Examples | None") -> "Examples":
        """For a run that starts from another's weights."""
        trained = spill.distinct(self.trained, origin.trained) if origin else self.trained
        return dataclasses.replace(self, trained=trained)

    def save(self, model_dir: str) -> None:
        path = os.path.join(model_dir, EXAMPLES)
        with files.staged(path) as scratch, files.open_binary(scratch, "wb") as file:
            np.savez(file, **vars(self))

    @classmethod
    def load(cls, model_dir: str) -> "Examples | None":
        """None if it is missing or damaged. It can be made again from the run's data."""
        with contextlib.suppress(OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
            path = os.path.join(model_dir, EXAMPLES)
            with files.open_binary(path) as file, zipfile.ZipFile(file) as archive:
                trained, held, held_from = (
                    spill.load(archive.open(f"{field.name}.npy"))
                    for field in dataclasses.fields(cls)
                )
            return cls(trained, held, str(held_from))
        return None
