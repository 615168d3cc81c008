"""Memory, and how time grows with the data. Each measurement is a process of its own."""

import contextlib
import dataclasses
import io
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.harness import lockstep_parts
from benchmarks.turns import training
from benchmarks.workspace import Workspace
from data_io.sources.tfrecord import examples, framing
from trainer.jobs.setup import memory
from trainer.reporting.log import read_lines


@dataclasses.dataclass
class Usage:
    seconds: float
    megabytes: list[float]  # Anonymous memory over time. Mapped files are the kernel's to drop.

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, peak {max(self.megabytes):,.0f} MB"


def _anonymous_megabytes(pid: int) -> float:
    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0.0


def watch(*arguments: str) -> Usage:
    """Of several workers, it follows whichever has the most."""
    started, samples = time.monotonic(), []
    with subprocess.Popen(
        [sys.executable, "-m", "trainer", *arguments],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        while process.poll() is None:
            with contextlib.suppress(OSError, psutil.Error):  # One has just ended.
                family = [process, *psutil.Process(process.pid).children(recursive=True)]
                samples.append(max(_anonymous_megabytes(x.pid) for x in family))
            time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"lockstep {' '.join(arguments)} failed")
    return Usage(time.monotonic() - started, samples)


def large_arrays(space: Workspace) -> None:
    print("\n## Arrays on two replicas\n")
    for rows in (2_600_000, 26_000_000):
        run, data = space.fresh("run"), space.arrays(rows, 2_600_000)
        usage = watch(
            "train",
            "--gin_file=arrays.gin",
            f"--data={data}",
            f"--model_dir={run}",
            "--cpu_replicas=2",
            "--gin_bindings=TRAIN_STEPS=2000",
        )
        scored = read_lines(str(run))[-1]
        print(
            f"x1 of {rows * 1024 / 1e9:.1f} GB: {usage}; "
            f"y1 R2 {scored['y1/r2']:.3f}, y2 accuracy {scored['y2/accuracy']:.3f}",
            flush=True,
        )


def long_run(space: Workspace) -> None:
    """Ten times each recipe's steps, with its evaluations and checkpoints, and a narrow model."""
    narrow = ["small_net.width=4", "small_net.depth=1", "IMAGE_SIZE=32"]
    runs = {
        "arrays.gin": (space.arrays(400_000), ["TRAIN_STEPS=50000", "mlp.widths=[64]"]),
        "classify_small.gin": (space.photos(), ["TRAIN_STEPS=15000", *narrow]),
    }
    print("\n## Long runs\n")
    for recipe, (data, bindings) in runs.items():
        flags = [f"--gin_file={recipe}", f"--data={data}", f"--model_dir={space.fresh('run')}"]
        usage = watch("train", *flags, *(f"--gin_bindings={line}" for line in bindings))
        tenths = [f"{np.median(part):,.0f}" for part in np.array_split(usage.megabytes, 10)]
        print(f"{recipe}: {usage}; median MB in each tenth: {' '.join(tenths)}", flush=True)


def scale(space: Workspace) -> None:
    print("\n## Packing and indexing 8x8 JPEGs\n")
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8)).save(buffer, "JPEG")
    for count in (100_000, 1_000_000):
        loose, records = space.fresh("tiny"), space.folder / f"tiny{count}.tfrecord"
        with open(records, "wb") as file:
            for label in range(count // 10_000):
                (folder := loose / str(label)).mkdir(parents=True)
                (folder / "0.jpg").write_bytes(buffer.getvalue())
                for nth in range(1, 10_000):
                    (folder / f"{nth}.jpg").hardlink_to(folder / "0.jpg")
                file.write(
                    framing.frame(
                        examples.serialize({"image": [buffer.getvalue()], "label": [label]})
                    )
                    * 10_000
                )
        output = f"--output={space.fresh('tiny packed')}"
        print(
            f"pack {count:,}: {watch('pack', f'--input={loose}', output)}",
            flush=True,
        )
        indexed = watch(
            "train",
            "--gin_file=classify_small.gin",
            f"--data={records}",
            f"--model_dir={space.fresh('run')}",
            "--holdout=0",
            "--gin_bindings=TRAIN_STEPS=1",
        )
        print(f"index {count:,} and train a step: {indexed}", flush=True)


def microbatches(space: Workspace) -> None:
    print("\n## The detector with a global batch of 64\n")
    ways = {
        "plain": [],
        "accumulated, microbatches of 8": ["MICROBATCH_SIZE = 8"],
        "recomputed": ["Settings.recompute = True"],
        "bfloat16": ["Settings.precision = 'bfloat16'"],
    }
    for name, bindings in ways.items():
        parts = lockstep_parts(
            "detect.gin", str(space.data / "bccd"), "GLOBAL_BATCH_SIZE = 64", *bindings
        )
        precision = parts.settings.precision_on("CPU")
        with memory.step_meter(parts.task, parts.spec, parts.settings, "CPU", precision) as measure:
            peaks = {
                size: measure(size) for size in (parts.microbatch, *(() if bindings else (10, 11)))
            }
        rate = training(parts.trainer(), space.rounds, 64)()
        sizes = ", ".join(f"{peak / 1e6:,.0f} MB for {size} images" for size, peak in peaks.items())
        print(f"{name}: {rate:.0f} examples/s; {sizes}", flush=True)
