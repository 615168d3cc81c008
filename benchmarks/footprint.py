"""Measures memory, and how time grows with the size of the data."""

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

from benchmarks.harness import assemble_recipe, binding_flags
from benchmarks.turns import trainer_contender
from benchmarks.workspace import Workspace
from data_io.sources.tfrecord import examples, framing
from trainer.jobs.setup import memory
from trainer.store.metrics import read_lines

_IMAGES_PER_CLASS = 10_000


@dataclasses.dataclass
class Usage:
    """The time and memory that one command used."""

    seconds: float
    # Samples of anonymous memory. Mapped files do not count, since the kernel can drop them.
    megabytes: list[float]

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, peak {max(self.megabytes):,.0f} MB"


def measure_command(*arguments: str) -> Usage:
    """Runs `lockstep` in a new process. With several workers, each sample is of the largest."""
    command = [sys.executable, "-m", "trainer", *arguments]
    started = time.monotonic()
    samples = []
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(OSError, psutil.Error):  # A process has just ended.
                family = [process, *psutil.Process(process.pid).children(recursive=True)]
                samples.append(max(_anonymous_megabytes(member.pid) for member in family))
            time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"lockstep {' '.join(arguments)} failed")
    return Usage(time.monotonic() - started, samples)


def large_arrays(workspace: Workspace) -> None:
    """Checks that memory does not grow with the size of the arrays."""
    print("\n## Arrays on two replicas\n")
    for rows in (2_600_000, 26_000_000):
        run = workspace.empty_path("run")
        usage = measure_command(
            "train",
            "--gin_file=arrays.gin",
            f"--data={workspace.arrays(rows, written_rows=2_600_000)}",
            f"--model_dir={run}",
            "--cpu_replicas=2",
            "--gin_bindings=TRAIN_STEPS=2000",
        )
        metrics = read_lines(str(run))[-1]
        print(
            f"x1 of {rows * 1024 / 1e9:.1f} GB: {usage}; "
            f"y1 R2 {metrics['y1/r2']:.3f}, y2 accuracy {metrics['y2/accuracy']:.3f}",
            flush=True,
        )


def long_run(workspace: Workspace) -> None:
    """Looks for leaks in ten times each recipe's steps, with its evaluations and checkpoints."""
    narrow_cnn = ["small_net.width=4", "small_net.depth=1", "IMAGE_SIZE=32"]
    data_and_bindings = {
        "arrays.gin": (workspace.arrays(400_000), ["TRAIN_STEPS=50000", "mlp.widths=[64]"]),
        "classify_small.gin": (workspace.packed_photos(), ["TRAIN_STEPS=15000", *narrow_cnn]),
    }
    print("\n## Long runs\n")
    for recipe, (data, bindings) in data_and_bindings.items():
        run = workspace.empty_path("run")
        flags = [f"--gin_file={recipe}", f"--data={data}", f"--model_dir={run}"]
        usage = measure_command("train", *flags, *binding_flags(bindings))
        medians = [f"{np.median(tenth):,.0f}" for tenth in np.array_split(usage.megabytes, 10)]
        print(f"{recipe}: {usage}; median MB in each tenth: {' '.join(medians)}", flush=True)


def scale(workspace: Workspace) -> None:
    """Measures packing and indexing for very many tiny images."""
    print("\n## Packing and indexing 8x8 JPEGs\n")
    for count in (100_000, 1_000_000):
        loose = workspace.empty_path("tiny")
        records = workspace.folder / f"tiny{count}.tfrecord"
        _write_tiny_images(count, loose, records)
        packed = workspace.empty_path("tiny packed")
        packing = measure_command("pack", f"--input={loose}", f"--output={packed}")
        print(f"pack {count:,}: {packing}", flush=True)
        indexing = measure_command(
            "train",
            "--gin_file=classify_small.gin",
            f"--data={records}",
            f"--model_dir={workspace.empty_path('run')}",
            "--holdout=0",
            "--gin_bindings=TRAIN_STEPS=1",
        )
        print(f"index {count:,} and train a step: {indexing}", flush=True)


def microbatches(workspace: Workspace) -> None:
    """Measures the detector's peak memory and speed with each setting that saves memory."""
    print("\n## The detector with a global batch of 64\n")
    cases = {
        "plain": [],
        "accumulated, microbatches of 8": ["MICROBATCH_SIZE = 8"],
        "recomputed": ["Settings.recompute = True"],
        "bfloat16": ["Settings.precision = 'bfloat16'"],
    }
    data = str(workspace.data / "bccd")
    for name, bindings in cases.items():
        job = assemble_recipe("detect.gin", data, "GLOBAL_BATCH_SIZE = 64", *bindings)
        sizes = [job.microbatch_size, 10, 11] if name == "plain" else [job.microbatch_size]
        precision = job.settings.precision_on("CPU")
        with memory.step_meter(job.training_input, job.settings, "CPU", precision) as meter:
            peaks = [f"{meter.measure(size) / 1e6:,.0f} MB for {size} images" for size in sizes]
        rate = trainer_contender(job.trainer(), workspace.rounds, 64)()
        print(f"{name}: {rate:.0f} examples/s; {', '.join(peaks)}", flush=True)


def _anonymous_megabytes(pid: int) -> float:
    match = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 / 1e6 if match else 0.0


def _write_tiny_images(count: int, folder: Path, records_path: Path) -> None:
    """Writes the same `count` images twice: as class folders, and as one TFRecord file."""
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8)).save(buffer, "JPEG")
    jpeg = buffer.getvalue()
    with open(records_path, "wb") as records:
        for label in range(count // _IMAGES_PER_CLASS):
            class_folder = folder / str(label)
            class_folder.mkdir(parents=True)
            (class_folder / "0.jpg").write_bytes(jpeg)
            for index in range(1, _IMAGES_PER_CLASS):
                (class_folder / f"{index}.jpg").hardlink_to(class_folder / "0.jpg")
            record = framing.frame(examples.serialize({"image": [jpeg], "label": [label]}))
            records.write(record * _IMAGES_PER_CLASS)
