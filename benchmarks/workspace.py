"""The data that the benchmarks share, made once in a scratch folder."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np

from trainer.cli.main import main

ROW_FLOATS = 256  # 1 kB.


@dataclasses.dataclass
class Workspace:
    folder: Path
    data: Path  # Holds photos/, neu/, bccd/ and tables/.
    rounds: int
    torch_python: str | None
    jax_python: str | None = None

    def photos(self, copies: int = 1, *pack_flags: str) -> str:
        """The photos, packed under ten arbitrary classes."""
        loose, packed = (
            self.folder / f"photos{copies}",
            self.folder / f"packed{copies}{''.join(pack_flags)}",
        )
        if not loose.exists():
            for nth, photo in enumerate(sorted((self.data / "photos").iterdir()) * copies):
                (loose / str(nth % 10)).mkdir(parents=True, exist_ok=True)
                (loose / str(nth % 10) / f"{nth}.jpg").symlink_to(photo.resolve())
        if not packed.exists():
            lockstep("pack", f"--input={loose}", f"--output={packed}", "--holdout=0", *pack_flags)
        return str(packed)

    @contextlib.contextmanager
    def without_the_kernel(self) -> Iterator[None]:
        """For the datasets that are built within."""
        with mock.patch.dict(os.environ, LOCKSTEP_NATIVE="0"):
            yield

    def fresh(self, name: str) -> Path:
        """A path with nothing at it, so that no earlier work is resumed and timed."""
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return self.folder / name

    def on_slow_storage(self, folder: str, milliseconds: int) -> str:
        """A copy that is slow to read in a process started with `slow_environment`."""
        target = self.folder / f"slow-{milliseconds}" / os.path.basename(folder)
        if not target.exists():
            shutil.copytree(folder, target)
        return str(target)

    def slow_environment(self) -> dict[str, str]:
        library, source = self.folder / "slow.so", Path(__file__).with_name("slow_storage.c")
        if not library.exists():
            subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        return {**os.environ, "LD_PRELOAD": str(library)}

    def arrays(self, rows: int, filled: int | None = None) -> str:
        """Two inputs and two outputs with a planted relation. Past `filled` rows, x1 is a hole."""
        folder = self.folder / f"arrays{rows}"
        if folder.exists():
            return str(folder)
        folder.mkdir()
        rng = np.random.default_rng(0)
        x1 = np.lib.format.open_memmap(folder / "x1.npy", "w+", np.float32, (rows, ROW_FLOATS))
        first = np.zeros(rows, np.float32)
        for start in range(0, filled or rows, 50_000):
            block = rng.random((min(50_000, rows - start), ROW_FLOATS), np.float32)
            x1[start : start + len(block)], first[start : start + len(block)] = block, block[:, 0]
        x1.flush()
        x2 = rng.random((rows, 3), np.float32)
        for name, values in (
            ("x2", x2),
            ("y1", 100 + 20 * first - 10 * x2[:, 0]),
            ("y2", x2.argmax(axis=1)),
        ):
            np.save(folder / f"{name}.npy", values)
        return str(folder)


def lockstep(*arguments: str) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        if main(arguments):
            raise RuntimeError(f"lockstep {' '.join(arguments)} failed")
