"""The data that the benchmarks share, which is generated once in a scratch folder."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from trainer.cli.main import main

_FLOATS_PER_ROW = 256  # 1 kB.
_ROWS_PER_WRITE = 50_000
_PHOTO_CLASSES = 10


@dataclasses.dataclass
class Workspace:
    """The scratch folder, and the command-line options that every benchmark gets."""

    folder: Path
    data: Path  # Holds photos/, neu/, bccd/ and tables/.
    rounds: int
    torch_python: str | None
    jax_python: str | None = None
    release: str | None = None

    def loose_photos(self, copies: int = 1) -> Path:
        """Returns a folder of links to the photos, divided into ten arbitrary classes."""
        folder = self.folder / f"photos{copies}"
        if not folder.exists():
            for index, photo in enumerate(sorted((self.data / "photos").iterdir()) * copies):
                class_folder = folder / str(index % _PHOTO_CLASSES)
                class_folder.mkdir(parents=True, exist_ok=True)
                (class_folder / f"{index}.jpg").symlink_to(photo.resolve())
        return folder

    def diamonds(self, rows: int) -> Path:
        """Returns a CSV file of ggplot2's diamonds, drawn with repeats and a little noise."""
        path = self.folder / f"diamonds{rows}.csv"
        if not path.exists():
            table = pd.read_csv(self.data / "tables/diamonds.csv")
            table = table.sample(rows, replace=True, random_state=0)
            table["depth"] += np.random.default_rng(0).normal(0, 0.1, rows)
            table.round(3).to_csv(path, index=False)
        return path

    def packed_photos(self, copies: int = 1, *pack_flags: str) -> str:
        """Returns the path of `loose_photos` after `lockstep pack`."""
        loose = self.loose_photos(copies)
        packed = self.folder / f"packed{copies}{''.join(pack_flags)}"
        if not packed.exists():
            lockstep("pack", f"--input={loose}", f"--output={packed}", "--holdout=0", *pack_flags)
        return str(packed)

    def empty_path(self, name: str) -> Path:
        """Returns a path with nothing at it, so that no earlier work is resumed and timed."""
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return self.folder / name

    def copy_to_slow_storage(self, folder: str, milliseconds: int) -> str:
        """Returns a copy whose reads are delayed in a process with `slow_storage_environment`."""
        target = self.folder / f"slow-{milliseconds}" / os.path.basename(folder)
        if not target.exists():
            shutil.copytree(folder, target)
        return str(target)

    def slow_storage_environment(self) -> dict[str, str]:
        """Returns environment variables that preload slow_storage.c into a process."""
        library = self.folder / "slow.so"
        if not library.exists():
            source = Path(__file__).with_name("slow_storage.c")
            subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        return {**os.environ, "LD_PRELOAD": str(library)}

    def arrays(self, rows: int, written_rows: int | None = None) -> str:
        """Returns a folder with the inputs x1 and x2, and outputs y1 and y2 that depend on them.

        x1 is a sparse file, whose rows past `written_rows` read as zeros.
        """
        folder = self.folder / f"arrays{rows}"
        if folder.exists():
            return str(folder)
        folder.mkdir()
        rng = np.random.default_rng(0)
        x1 = np.lib.format.open_memmap(folder / "x1.npy", "w+", np.float32, (rows, _FLOATS_PER_ROW))
        first_column = np.zeros(rows, np.float32)
        for start in range(0, written_rows or rows, _ROWS_PER_WRITE):
            stop = min(start + _ROWS_PER_WRITE, rows)
            block = rng.random((stop - start, _FLOATS_PER_ROW), np.float32)
            x1[start:stop] = block
            first_column[start:stop] = block[:, 0]
        x1.flush()
        x2 = rng.random((rows, 3), np.float32)
        np.save(folder / "x2.npy", x2)
        np.save(folder / "y1.npy", 100 + 20 * first_column - 10 * x2[:, 0])
        np.save(folder / "y2.npy", x2.argmax(axis=1))
        return str(folder)


def lockstep(*arguments: str) -> None:
    """Runs a command in this process, and keeps its output apart from the benchmark's results."""
    with contextlib.redirect_stdout(sys.stderr):
        if main(arguments):
            raise RuntimeError(f"lockstep {' '.join(arguments)} failed")
