"""trained_on.npz: which examples a run trains on and holds out, wherever its data may move."""

import contextlib
import dataclasses
import os
import zipfile
from typing import NamedTuple

import numpy as np

from data_io.sources import digests, subsets
from data_io.sources.source import Source
from data_io.splitting import overlap
from data_io.storage import files, spill

EXAMPLES = "trained_on.npz"


class HeldOut(NamedTuple):
    """The examples that a run holds out of its training data.

    Attributes:
        indexes: Their sorted indexes.
        digest: Stands for the data and the options that they were chosen with.
        description: Says what they are, in words that follow "Validating on".
        groups: The group of every example, held out or not, if groups were found and not given.
    """

    indexes: np.ndarray = np.zeros(0, np.int64)
    digest: str = ""
    description: str = ""
    groups: np.ndarray = np.zeros(0, np.uint64)


@dataclasses.dataclass(frozen=True)
class RunExamples:
    """A run's examples, known by their content.

    Attributes:
        trained: The sorted digests of the training examples, and of known copies of them.
        held_out: The examples that were held out for validation.
        expects_duplicates: Whether so few examples are possible that an equal one is no copy.
        unlisted: Training data that is too large for `trained`, and is searched in its place.
    """

    trained: np.ndarray
    held_out: HeldOut
    expects_duplicates: bool = False
    unlisted: Source | None = None

    def count_in(self, source: Source) -> int:
        """How many of the source's examples the run has trained on."""
        return int(self._is_trained(source).sum())

    def unseen_part_of(self, source: Source) -> Source | None:
        """Returns the source without the copies of training examples, or None if all are such."""
        is_trained = self._is_trained(source)
        if self.expects_duplicates or not is_trained.any():
            return source
        return None if is_trained.all() else subsets.subset(source, np.flatnonzero(~is_trained))

    def _is_trained(self, source: Source) -> np.ndarray:
        is_listed = digests.isin_sorted(source.digests(), self.trained)
        if self.unlisted is None:
            return is_listed
        return is_listed | overlap.occurs_in(source, self.unlisted)

    def with_those_of(self, origin: "RunExamples | None") -> "RunExamples":
        """Adds the training examples of the run whose weights this one starts from."""
        if origin is None:
            return self
        return dataclasses.replace(self, trained=spill.distinct(self.trained, origin.trained))

    def save(self, model_dir: str) -> None:
        """Writes nothing for `unlisted` data, so that later commands go to that data itself."""
        if self.unlisted is not None:
            return
        path = os.path.join(model_dir, EXAMPLES)
        with files.staged(path) as scratch, files.open_binary(scratch, "wb") as file:
            np.savez(
                file,
                trained=self.trained,
                held=self.held_out.indexes,
                held_from=self.held_out.digest,
                description=self.held_out.description,
                groups=self.held_out.groups,
                expects_duplicates=self.expects_duplicates,
            )

    @classmethod
    def load(cls, model_dir: str) -> "RunExamples | None":
        """Returns None if the file is missing or damaged. It can be made again from the data."""
        path = os.path.join(model_dir, EXAMPLES)
        with (
            contextlib.suppress(OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile),
            files.open_binary(path) as file,
            zipfile.ZipFile(file) as archive,
        ):
            arrays = {
                name.removesuffix(".npy"): spill.load(archive.open(name))
                for name in archive.namelist()
            }
            # Runs of version 4 and earlier have only `trained`, `held` and `held_from`.
            held_out = HeldOut(
                indexes=arrays["held"],
                digest=str(arrays["held_from"]),
                description=str(arrays.get("description", "")),
                groups=arrays.get("groups", HeldOut().groups),
            )
            return cls(arrays["trained"], held_out, bool(arrays.get("expects_duplicates")))
        return None
