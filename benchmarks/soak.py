"""Stops a run again and again, and compares the result with an unbroken run.

python -m benchmarks.soak --kills=200
"""

import argparse
import dataclasses
import multiprocessing
import os
import pathlib
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess

import numpy as np
from PIL import Image

from trainer.cli.main import main
from trainer.reporting.log import read_lines
from trainer.store.checkpoints import Checkpoints

_STEPS_A_KILL, _STEPS_PER_LOOP, _EVAL_EVERY = 60, 3, 30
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
# Each start is a fork of a process that has imported TensorFlow and run none of it.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["trainer.jobs.train.training", "tasks.classification"])


@dataclasses.dataclass
class Outcome:
    kills: int = 0
    during_a_save: int = 0  # By SIGKILL.
    during_an_evaluation: int = 0  # By SIGTERM.
    identical: bool = False
    each_step_once: bool = False


def soak(folder: pathlib.Path, kills: int, seed: int) -> Outcome:
    rng, outcome, steps = random.Random(seed), Outcome(), _STEPS_A_KILL * (kills + 1)
    _write_images(folder / "data")
    unbroken = _start(folder, "unbroken", steps)
    for nth in range(kills):
        _interrupt(folder, _start(folder, "killed", steps), nth % 5, rng, outcome)
    for process in (_start(folder, "killed", steps), unbroken):
        process.join()
        if process.exitcode:
            raise RuntimeError(f"A run failed:\n{(folder / f'{process.name}.log').read_text()}")

    first, second = (Checkpoints(str(folder / name)).read(steps) for name in ("unbroken", "killed"))
    outcome.identical = first.progress == second.progress and all(
        np.array_equal(value, second.values[name]) for name, value in first.values.items()
    )
    logs = [
        [(x["split"], x["step"], x["loss"]) for x in read_lines(str(folder / name))]
        for name in ("unbroken", "killed")
    ]
    trained = [step for split, step, _ in logs[1] if split == "train"]
    outcome.each_step_once = logs[0] == logs[1] and trained == list(
        range(_STEPS_PER_LOOP, steps + 1, _STEPS_PER_LOOP)
    )
    return outcome


def _start(folder: pathlib.Path, name: str, steps: int) -> BaseProcess:
    command = ["train", "--gin_file=classify_small.gin", f"--data={folder / 'data'}"]
    command += [f"--gin_bindings={binding}" for binding in (*_BINDINGS, f"TRAIN_STEPS={steps}")]
    arguments = [*command, f"--model_dir={folder / name}"], folder / f"{name}.log"
    (process := _PROCESSES.Process(target=_train, name=name, args=arguments)).start()
    return process


def _train(command: list[str], log: pathlib.Path) -> None:
    with open(log, "w") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    os._exit(main(command))


def _interrupt(
    folder: pathlib.Path, process: BaseProcess, kind: int, rng: random.Random, outcome: Outcome
) -> None:
    """In turn: in an evaluation, in a save, at any moment by either signal, and in starting up."""
    run, saved = folder / "killed", Checkpoints(str(folder / "killed"))
    before, number = saved.steps(), signal.SIGTERM if kind in (0, 3) else signal.SIGKILL

    def until(condition: Callable[[], bool]) -> None:
        while not condition() and process.is_alive():
            time.sleep(0.001)

    def saving() -> bool:
        return any((run / "checkpoints").glob(".partial-*"))

    def evaluating() -> bool:
        last = (run / "metrics.jsonl").read_bytes()[-1000:].splitlines()[-1]
        return b'"train"' in last and int(last.split()[1].rstrip(b",")) % _EVAL_EVERY == 0

    if kind == 4:
        time.sleep(rng.uniform(0, 4))
    else:
        until(lambda: saved.steps() != before)
        time.sleep(rng.uniform(0, 0.1))
        until({0: evaluating, 1: saving}.get(kind, lambda: True))
    process.terminate() if number == signal.SIGTERM else process.kill()
    process.join()
    outcome.kills += process.exitcode == (128 + number if number == signal.SIGTERM else -number)
    outcome.during_a_save += kind != 4 and saving()
    if number == signal.SIGTERM:
        outcome.during_an_evaluation += saved.choose("latest").progress.unscored


def _write_images(folder: pathlib.Path) -> None:
    rng = np.random.default_rng(0)
    for nth in range(101):
        (folder / str(nth % 3)).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 200, (24, 24, 3)) + 25 * (nth % 3)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / str(nth % 3) / f"{nth}.jpg")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        result = soak(pathlib.Path(scratch), options.kills, options.seed)
    print(result)
    sys.exit(not (result.identical and result.each_step_once and result.kills == options.kills))
