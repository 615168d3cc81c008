"""Compares contenders in alternating turns, so that a noisy machine disturbs them all alike."""

import contextlib
import gc
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import tensorflow as tf

from benchmarks.turns import Contender
from trainer.cli import config
from trainer.cluster import strategy
from trainer.engine.input.feeding import on_one_host
from trainer.jobs.setup import sources
from trainer.jobs.setup.assembly import Assembly, assemble
from trainer.jobs.setup.task_setup import inspect_training_input, prepare_task


def compare(
    title: str, contenders: Mapping[str, Contender], ratios: Sequence[tuple[str, str]], rounds: int
) -> None:
    """Prints the median and range of each contender's rate, and of the ratios within each round.

    Args:
        title: The heading to print.
        contenders: The contenders by name. Each takes one turn in every round.
        ratios: The (numerator, denominator) names of the ratios to print.
        rounds: How many rounds to run.
    """
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            rates[name].append(contender())
            gc.collect()  # Ends the input threads that the contender left running.
    print(f"\n## {title}\n")
    for name in contenders:
        print(f"{name:<58}{format_spread(rates[name], ',.0f')} examples/s")
    for ours, theirs in ratios:
        speedups = [our / their for our, their in zip(rates[ours], rates[theirs], strict=True)]
        print(f"  {ours} / {theirs}: {format_spread(speedups, '.2f')}", flush=True)


def lockstep_over_others(contenders: Iterable[str]) -> list[tuple[str, str]]:
    """Returns the `ratios` that compare the contender "Lockstep" with each of the others."""
    return [("Lockstep", name) for name in contenders if name != "Lockstep"]


def format_spread(values: Sequence[float], spec: str) -> str:
    """Formats values as "median (minimum to maximum)"."""
    return f"{statistics.median(values):{spec}} ({min(values):{spec}} to {max(values):{spec}})"


def measure_batches(batches: Iterable[object], count: int, batch_size: int, skip: int = 1) -> float:
    """Returns the examples per second over `count` batches, after `skip` batches of warm-up."""
    iterator = iter(batches)
    for _ in range(skip):
        next(iterator)
    started = time.perf_counter()
    for _ in range(count):
        next(iterator)
    return count * batch_size / (time.perf_counter() - started)


@contextlib.contextmanager
def peer_process(
    module: str, *arguments: object, python: str = sys.executable, **variables: str
) -> Iterator[Callable[[str], Contender]]:
    """Runs a module in another process, and yields a function that gives its contenders by name.

    The module prints one line when it is ready. It then reads a name from each line of its input,
    and prints that contender's rate. `variables` are added to its environment.
    """
    command = [python, "-m", module, *map(str, arguments)]
    environment = {**os.environ, **variables}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:

        def take_turn(name: str) -> float:
            print(name, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        process.stdout.readline()
        yield lambda name: partial(take_turn, name)


def binding_flags(bindings: Iterable[str]) -> list[str]:
    """Returns a `--gin_bindings` flag for each binding."""
    return [f"--gin_bindings={binding}" for binding in bindings]


def lockstep_input(recipe: str, data: str | None, *bindings: str) -> tf.data.Dataset:
    """Returns the training batches exactly as a run gets them, in the guaranteed order."""
    parsed = config.parse([recipe], ["DataOptions.holdout = 0", *bindings])
    task = parsed.task()
    settings = parsed.settings()
    splits = sources.open_sources(task, data, None, settings)
    prepare_task(task, splits, None)
    feed = inspect_training_input(task, splits.train, settings, settings.global_batch_size)
    return on_one_host(task, feed.plan)


def assemble_recipe(recipe: str, data: str | None, *bindings: str) -> Assembly:
    """Builds a recipe's model, optimizer and input on the local device, with no run folder."""
    parsed = config.parse([recipe], ["DataOptions.holdout = 0", *bindings])
    task = parsed.task()
    settings = parsed.settings()
    splits = sources.open_sources(task, data, None, settings)
    return assemble(task, splits, settings, strategy.single_replica())
