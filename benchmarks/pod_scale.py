"""Measures what matters on many hosts: sharding, large checkpoints, large data and goodput.

The tasks here are given to `lockstep train` by the name of this module.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import gin
import numpy as np
import tensorflow as tf
import tf_keras

from benchmarks.footprint import measure_command
from benchmarks.harness import assemble_recipe, binding_flags, format_spread
from benchmarks.workspace import Workspace
from data_io.sources.tfrecord import examples, framing
from tasks import Task
from trainer.store import bundles, time_spent
from trainer.store.checkpoints import Checkpoints
from trainer.store.metrics import read_lines
from trainer.store.progress import Progress

_SHARDED = "Settings.shard_optimizer = True"
_CONSTANT_RATE = ["Optimization.schedule = 'constant'", "Optimization.warmup = 0"]
_RECORDS_PER_SHARD = 1_000_000


@gin.configurable
class Mlp(Task):
    """A regression from `x` to `y`. Its size is in its hidden layers."""

    def __init__(self, width: int = 16, depth: int = 1) -> None:
        self.width = width
        self.depth = depth

    vectorized = True

    def preprocess(self, example: Any, seed: Any) -> tuple[Any, Any]:
        return example["x"], example["y"]

    def build_model(self) -> tf_keras.Model:
        hidden = [tf_keras.layers.Dense(self.width, "relu") for _ in range(self.depth + 1)]
        return tf_keras.Sequential([*hidden, tf_keras.layers.Dense(1)])

    def losses(self, targets: tf.Tensor, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"squared_error": tf.square(outputs[:, 0] - targets)}


def sharded_optimizer(workspace: Workspace) -> None:
    """Trains 67 million weights with AdamW on four workers, plain and sharded."""
    model = ["Mlp.width = 4096", "Mlp.depth = 4", "GLOBAL_BATCH_SIZE = 512", "LEARNING_RATE = 1e-5"]
    data = _records(workspace, shards=1, records_per_shard=10_000)

    def train(name: str, workers: int, steps: int, *more: str) -> float:
        command = _train(workspace.folder / name, data, steps, "STEPS_PER_LOOP = 2", *model, *more)
        return max(measure_command(*_on_workers(workers), *command).megabytes)

    print("\n## A sharded optimizer on four workers\n")
    for _ in range(workspace.rounds):
        step_seconds = []
        for name, bindings in {"plain": [], "sharded": [_SHARDED]}.items():
            run = workspace.empty_path(name)
            megabytes = train(name, 4, 8, *bindings)
            rates = [line["examples_per_second"] for line in read_lines(str(run))[1:]]
            step_seconds.append(512 / statistics.median(rates))
            print(f"{name}: {megabytes:,.0f} MB, {step_seconds[-1]:.2f} s a step", flush=True)
        print(f"  the step takes {step_seconds[1] / step_seconds[0]:.2f} times as long")
    print(f"Losses differ by {_largest_difference(workspace, 'plain', 'sharded'):.1g}")
    train("sharded", 1, 10)
    train("plain", 1, 10)
    print(f"Resumed on one worker: {_largest_difference(workspace, 'plain', 'sharded'):.1g}")
    shutil.copytree(workspace.folder / "plain", workspace.empty_path("moved"))
    megabytes = train("moved", 4, 12, _SHARDED)
    train("plain", 1, 12)
    difference = _largest_difference(workspace, "plain", "moved")
    print(f"Resumed from one worker, sharded: {difference:.1g}, in {megabytes:,.0f} MB")


def large_checkpoint(workspace: Workspace) -> None:
    """Saves and restores 4 GB in a process of its own, nearly all of it in three tensors."""
    print("\n## A checkpoint of 4 GB\n")
    data = _records(workspace, shards=1, records_per_shard=10_000)
    command = [sys.executable, "-m", "benchmarks.checkpoint_memory"]
    subprocess.run([*command, data, workspace.empty_path("run")], check=True)


def many_records(workspace: Workspace) -> None:
    """Starts and resumes on a million records, and on a billion that are links to the same."""
    print("\n## Starting on indexed records\n")
    results: dict[str, list[Any]] = {}
    for shards in (1, 1000):
        data = _records(workspace, shards, _RECORDS_PER_SHARD)
        usage = measure_command(*_train(workspace.empty_path("run"), data, 1))
        print(f"{shards:,} million records, with indexing: {usage}", flush=True)
    for _ in range(workspace.rounds):
        for shards in (1, 1000):
            data = _records(workspace, shards, _RECORDS_PER_SHARD)
            run = workspace.empty_path("run")
            new = measure_command(*_train(run, data, 2))
            far = shards * _RECORDS_PER_SHARD * 9 // 10 // 32
            _move_checkpoint(run, far)
            resumed = measure_command(*_train(run, data, far + 2))
            for start, usage in {"a new run": new, "a resume at 90%": resumed}.items():
                results.setdefault(f"{shards:,} million, {start}", []).append(usage)
    for name, usages in results.items():
        seconds = format_spread([usage.seconds for usage in usages], ".1f")
        print(f"{name}: {seconds} s, {max(max(usage.megabytes) for usage in usages):,.0f} MB")


def eight_workers(workspace: Workspace) -> None:
    """Compares the losses of eight workers, whose optimizer is sharded, with those of one."""
    data = _records(workspace, shards=1, records_per_shard=10_000)
    for workers in (1, 8):
        command = _train(workspace.empty_path(str(workers)), data, 100, "STEPS_PER_LOOP = 10")
        measure_command(*_on_workers(workers), *command, *binding_flags([_SHARDED]))
    print(f"\nEight workers' losses differ by {_largest_difference(workspace, '1', '8'):.1g}")


def flops(workspace: Workspace) -> None:
    """Compares the count behind `flops_per_second` with one from the models' descriptions."""
    run = workspace.empty_path("run")
    data = _records(workspace, shards=1, records_per_shard=10_000)
    measure_command(*_train(run, data, 10, "Mlp.width = 256", "Mlp.depth = 2"))
    line = read_lines(str(run))[-1]
    by_hand = 2 * (2 * 4 * 256 + 3 * (2 * 256 * 256 + 256))
    logged = line["flops_per_second"] / line["examples_per_second"]
    print(f"\nAn MLP: {logged / by_hand:.4f} times the count by hand")

    stem = 112**2 * 7 * 7 * 3 * 64
    rest = 2048 * 10
    channels, side = 64, 56
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            rest += side**2 * channels * width
            side //= 2 if block == 0 and width > 64 else 1
            rest += side**2 * (9 * width * width + width * 4 * width)
            rest += side**2 * channels * 4 * width if block == 0 else 0
            channels = 4 * width
    job = assemble_recipe("classify_resnet50.gin", workspace.packed_photos())
    counted = job.network.info.flops_per_example
    print(
        f"ResNet-50: {counted:.4g}, {counted / (2 * (2 * stem + 3 * rest)):.4f} times that by hand"
    )


def goodput(workspace: Workspace) -> None:
    """Kills a run twice. The stopwatch goes by when this process sees the log's lines appear."""
    run = workspace.empty_path("run")
    data = _records(workspace, shards=1, records_per_shard=10_000)
    bindings = ["Mlp.width = 1024", "GLOBAL_BATCH_SIZE = 512", "STEPS_PER_LOOP = 10"]
    command = _train(run, data, 1500, "CHECKPOINT_EVERY = 300", *bindings)
    seconds_by_step: dict[int, float] = {}  # A loop that is done again replaces its first try.
    wall_seconds = 0.0
    for kill_at in (450, 1100, None):
        started = time.monotonic()
        seen_at: dict[int, float] = {}
        quiet = subprocess.DEVNULL
        with subprocess.Popen([sys.executable, "-m", "trainer", *command], stderr=quiet) as process:
            while process.poll() is None:
                step = max((line["step"] for line in read_lines(str(run))), default=0)
                seen_at[step] = seen_at.get(step) or time.monotonic()
                if step == kill_at:
                    process.kill()
                time.sleep(0.01)
        wall_seconds += time.monotonic() - started
        steps = list(seen_at)
        resumed_at = steps.index(min(steps))
        for before, step in zip(steps[resumed_at + 1 :], steps[resumed_at + 2 :], strict=False):
            loop_seconds = (seen_at[step] - seen_at[before]) * 10 / (step - before)
            seconds_by_step |= dict.fromkeys(range(before + 10, step + 1, 10), loop_seconds)
    kept_seconds = 150 * statistics.mean(seconds_by_step.values())
    logged = read_lines(str(run))[-1]["goodput"]
    print(f"\nGoodput: {logged:.3f} in the log, {kept_seconds / wall_seconds:.3f} by the stopwatch")
    print({activity.value: round(x, 1) for activity, x in time_spent.load(str(run)).items()})


def _train(run: Path, data: Path, steps: int, *bindings: str) -> list[str]:
    task = [f"import {__name__}", "run.task = @Mlp()", f"TRAIN_STEPS = {steps}", *_CONSTANT_RATE]
    task.append("RecordFields.images = False")
    flags = [f"--data={data}", f"--model_dir={run}", "--holdout=0", "--gin_file=base.gin"]
    return ["train", *flags, *binding_flags([*task, *bindings])]


def _on_workers(count: int) -> list[str]:
    return ["launch", f"--workers={count}", "--"] if count > 1 else []


def _records(workspace: Workspace, shards: int, records_per_shard: int) -> Path:
    """Returns a folder of links to one file of tiny records."""
    target = workspace.folder / f"records{records_per_shard}.bin"
    if not target.exists():
        with open(target, "wb") as file:
            for x in np.random.default_rng(0).normal(size=(records_per_shard, 4)).tolist():
                file.write(framing.frame(examples.serialize({"x": x, "y": [x[0] * x[1]]})))
    folder = workspace.folder / f"records{shards}x{records_per_shard}"
    if not folder.exists():
        folder.mkdir()
        for number in range(shards):
            os.symlink(target, folder / f"train-{number:05d}.tfrecord")
    return folder


def _move_checkpoint(run: Path, step: int) -> None:
    """Makes the run seem to have come to this step."""
    store = Checkpoints(str(run))
    values = store.read(store.steps()[-1]).values | {"step": np.array(step)}
    store.save(Progress(step), bundles.cut_into_pieces(values, {}), keep=1)


def _largest_difference(workspace: Workspace, *names: str) -> float:
    """Between two runs' losses, relative to them."""
    first, second = (
        np.array([line["loss"] for line in read_lines(str(workspace.folder / name))])
        for name in names
    )
    return float(np.abs(first / second - 1).max())
