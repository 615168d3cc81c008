"""Interrupts a run again and again, and compares the result with an uninterrupted run.

python -m benchmarks.soak --kills=200
"""

import argparse
import dataclasses
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np
from PIL import Image

from trainer.cli.main import main
from trainer.store.checkpoints import Checkpoints
from trainer.store.metrics import read_lines

_STEPS_PER_KILL = 60
_STEPS_PER_LOOP = 3
_EVAL_EVERY = 30
_BINDINGS = (
    f"STEPS_PER_LOOP={_STEPS_PER_LOOP}",
    f"EVAL_EVERY={_EVAL_EVERY}",
    "CHECKPOINT_EVERY=9",
    "GLOBAL_BATCH_SIZE=8",
    "small_net.width=8",
    "small_net.depth=1",
    "Optimization.ema_decay=0.9",
    "DataOptions.holdout=0.5",
)
# When to interrupt the run, and with which signal. They are used in turn.
_INTERRUPTIONS = (
    ("evaluating", signal.SIGTERM),
    ("saving", signal.SIGKILL),
    ("training", signal.SIGKILL),
    ("training", signal.SIGTERM),
    ("starting", signal.SIGKILL),
)
# To start quickly, each run is a fork of a process that has imported TensorFlow and run no op.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["trainer.jobs.train.training", "tasks.classification"])


@dataclasses.dataclass
class Outcome:
    """How often the run was interrupted, and whether it ended as the uninterrupted run did."""

    kills: int = 0
    during_a_save: int = 0  # By SIGKILL.
    during_an_evaluation: int = 0  # By SIGTERM.
    identical: bool = False  # Whether the last checkpoints are equal bit for bit.
    each_step_once: bool = False  # Whether the logs are equal, and have every loop once.


def soak(folder: Path, kills: int, seed: int) -> Outcome:
    """Trains two runs in `folder`, and interrupts one of them `kills` times."""
    rng = random.Random(seed)
    outcome = Outcome()
    steps = _STEPS_PER_KILL * (kills + 1)
    killed_run = folder / "killed"
    unbroken_run = folder / "unbroken"
    _write_images(folder / "data")

    unbroken = _start_training(unbroken_run, steps)
    for moment, signal_number in itertools.islice(itertools.cycle(_INTERRUPTIONS), kills):
        process = _start_training(killed_run, steps)
        _wait_for_moment(moment, process, killed_run, rng)
        outcome.kills += _interrupt(process, signal_number)
        if moment != "starting" and _is_saving(killed_run):
            outcome.during_a_save += 1
        if signal_number == signal.SIGTERM and _has_unfinished_evaluation(killed_run):
            outcome.during_an_evaluation += 1
    for process in (_start_training(killed_run, steps), unbroken):
        process.join()
        if process.exitcode:
            raise RuntimeError(f"A run failed:\n{(folder / f'{process.name}.log').read_text()}")

    outcome.identical = _have_equal_checkpoints(unbroken_run, killed_run, steps)
    log = _logged_losses(killed_run)
    logged_steps = [step for split, step, _ in log if split == "train"]
    expected_steps = list(range(_STEPS_PER_LOOP, steps + 1, _STEPS_PER_LOOP))
    outcome.each_step_once = log == _logged_losses(unbroken_run) and logged_steps == expected_steps
    return outcome


def _start_training(run: Path, steps: int) -> BaseProcess:
    command = ["train", "--gin_file=classify_small.gin", f"--data={run.parent / 'data'}"]
    command += [f"--gin_bindings={binding}" for binding in (*_BINDINGS, f"TRAIN_STEPS={steps}")]
    command.append(f"--model_dir={run}")
    log = run.with_suffix(".log")
    process = _PROCESSES.Process(target=_run_command, name=run.name, args=(command, log))
    process.start()
    return process


def _run_command(command: list[str], log: Path) -> None:
    with open(log, "w") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    os._exit(main(command))


def _wait_for_moment(moment: str, process: BaseProcess, run: Path, rng: random.Random) -> None:
    def wait_until(condition: Callable[[], bool]) -> None:
        while not condition() and process.is_alive():
            time.sleep(0.001)

    if moment == "starting":
        time.sleep(rng.uniform(0, 4))
        return
    checkpoints = Checkpoints(str(run))
    earlier_steps = checkpoints.steps()
    wait_until(lambda: checkpoints.steps() != earlier_steps)
    time.sleep(rng.uniform(0, 0.1))
    if moment == "evaluating":
        wait_until(lambda: _is_evaluating(run))
    elif moment == "saving":
        wait_until(lambda: _is_saving(run))


def _interrupt(process: BaseProcess, signal_number: signal.Signals) -> bool:
    """Sends the signal, and returns whether that is what ended the process."""
    if signal_number == signal.SIGTERM:
        process.terminate()
        expected_status = 128 + signal_number  # Lockstep saves, and exits by itself.
    else:
        process.kill()
        expected_status = -signal_number
    process.join()
    return process.exitcode == expected_status


def _is_saving(run: Path) -> bool:
    return any((run / "checkpoints").glob(".partial-*"))


def _is_evaluating(run: Path) -> bool:
    """Whether the log ends with a training step after which an evaluation is due."""
    last_line = (run / "metrics.jsonl").read_bytes()[-1000:].splitlines()[-1]
    if b'"train"' not in last_line:
        return False
    step = int(last_line.split()[1].rstrip(b","))
    return step % _EVAL_EVERY == 0


def _has_unfinished_evaluation(run: Path) -> bool:
    return Checkpoints(str(run)).choose("latest").progress.needs_evaluation


def _have_equal_checkpoints(run: Path, other_run: Path, step: int) -> bool:
    first = Checkpoints(str(run)).read(step)
    second = Checkpoints(str(other_run)).read(step)
    return first.progress == second.progress and all(
        np.array_equal(value, second.values[name]) for name, value in first.values.items()
    )


def _logged_losses(run: Path) -> list[tuple[str, int, float]]:
    return [(line["split"], line["step"], line["loss"]) for line in read_lines(str(run))]


def _write_images(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for index in range(101):
        label = index % 3
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 200, (24, 24, 3)) + 25 * label
        Image.fromarray(pixels.astype(np.uint8)).save(folder / str(label) / f"{index}.jpg")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        result = soak(Path(scratch), options.kills, options.seed)
    print(result)
    has_passed = result.identical and result.each_step_once and result.kills == options.kills
    sys.exit(0 if has_passed else 1)
