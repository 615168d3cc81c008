"""Measures what a run costs besides its steps: starting, resuming and saving."""

import collections
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import binding_flags, format_spread
from benchmarks.workspace import Workspace

_LOCKSTEP = [sys.executable, "-m", "trainer"]
_IMPORT_ONLY = [sys.executable, "-c", "import os, tensorflow; os._exit(0)"]
_LOG_EVERY_STEP = ["TRAIN_STEPS=100", "STEPS_PER_LOOP=1"]


def start(workspace: Workspace) -> None:
    """Measures the time to the first step, here and in a release. The images are in the cache."""
    print("\n## Seconds to the first step, less `import tensorflow`\n")
    checkouts = {"now": ".", **({"release": workspace.release} if workspace.release else {})}
    for recipe, data_name in (("classify_small.gin", "neu"), ("detect.gin", "bccd")):
        data = workspace.data.resolve() / data_name
        killed_runs = {name: workspace.empty_path(f"killed_{name}") for name in checkouts}
        for name, checkout in checkouts.items():
            _kill_after_first_checkpoint(recipe, data, killed_runs[name], checkout)
        seconds = collections.defaultdict(list)
        for _ in range(workspace.rounds):
            importing = _seconds_to_import_tensorflow()
            new_run = workspace.empty_path("run")
            seconds["a new run"].append(seconds_to_first_step(recipe, data, new_run) - importing)
            for name, checkout in checkouts.items():
                total = seconds_to_first_step(recipe, data, killed_runs[name], checkout=checkout)
                seconds[f"after a kill, {name}"].append(total - importing)
        for title, values in seconds.items():
            print(f"{recipe}, {title}: {format_spread(values, '.1f')}", flush=True)
        if workspace.release:
            ratios = np.divide(seconds["after a kill, now"], seconds["after a kill, release"])
            print(f"  now / release: {format_spread(ratios, '.2f')}")


def saves(workspace: Workspace) -> None:
    """Measures how long training pauses to save ResNet-50. Every second loop ends with a save."""
    bindings = [
        "GLOBAL_BATCH_SIZE=4",
        "STEPS_PER_LOOP=3",
        "CHECKPOINT_EVERY=6",
        f"TRAIN_STEPS={6 * (workspace.rounds + 2)}",
        "EPOCHS=None",
        "DataOptions.holdout=0",
    ]
    arguments = _train_arguments(
        "classify_resnet50.gin", workspace.data / "neu/train", workspace.empty_path("run"), bindings
    )
    command = [sys.executable, "-m", "benchmarks.loop_times", *arguments]
    times = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    first_pause, *later_pauses = times["pauses"][1::2]
    loops_after_a_save = times["loops"][4::2]
    other_loops = times["loops"][3::2]
    print("\n## Seconds that training stands still for a ResNet-50 save\n")
    print(
        f"{format_spread(later_pauses, '.3f')}, but {first_pause:.2f} for the first. The loop "
        f"after a save takes {format_spread(loops_after_a_save, '.2f')}, and others "
        f"{format_spread(other_loops, '.2f')}.",
        flush=True,
    )


def _train_arguments(recipe: str, data: Path, run: Path, bindings: list[str]) -> list[str]:
    flags = [f"--gin_file={recipe}", f"--data={data}", f"--model_dir={run}"]
    return ["train", *flags, *binding_flags(bindings)]


def _kill_after_first_checkpoint(recipe: str, data: Path, run: Path, checkout: str) -> None:
    arguments = _train_arguments(recipe, data, run, [*_LOG_EVERY_STEP, "CHECKPOINT_EVERY=2"])
    with subprocess.Popen(
        _LOCKSTEP + arguments, stderr=subprocess.DEVNULL, cwd=checkout
    ) as process:
        while not any(run.glob("checkpoints/ckpt-*.index")):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()


def seconds_to_first_step(
    recipe: str, data: Path, run: Path, *bindings: str, checkout: str = "."
) -> float:
    """Starts training, and kills it as soon as it logs a step."""
    command = _LOCKSTEP + _train_arguments(recipe, data, run, [*_LOG_EVERY_STEP, *bindings])
    started = time.monotonic()
    output = []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=checkout) as process:
        for line in process.stderr:
            if line.startswith("step "):
                process.kill()
                return time.monotonic() - started
            output.append(line)
    raise RuntimeError("".join(output))


def _seconds_to_import_tensorflow() -> float:
    started = time.monotonic()
    subprocess.run(_IMPORT_ONLY, check=True, capture_output=True)
    return time.monotonic() - started
