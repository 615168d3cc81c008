"""Contenders taking turns, so that a noisy machine disturbs them all alike."""

import contextlib
import gc
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import tensorflow as tf

from benchmarks.turns import Contender
from trainer.cli import config
from trainer.cluster import strategy
from trainer.engine.input.feeding import on_one_host
from trainer.jobs.setup import sources
from trainer.jobs.setup.assembly import Assembly, assemble, prepare_task, training_feed


def compare(
    title: str, contenders: Mapping[str, Contender], ratios: Sequence[tuple[str, str]], rounds: int
) -> None:
    """Prints each one's median and range, and those of the ratios within each round."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            rates[name].append(contender())
            gc.collect()  # Ends the input threads that it left.
    print(f"\n## {title}\n")
    for name, found in rates.items():
        print(f"{name:<58}{spread(found, ',.0f')} examples/s")
    for ours, theirs in ratios:
        found = [a / b for a, b in zip(rates[ours], rates[theirs], strict=True)]
        print(f"  {ours} / {theirs}: {spread(found, '.2f')}", flush=True)


def spread(values: Sequence[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def drain(batches: Iterable[object], count: int, batch_size: int, skip: int = 1) -> float:
    """The rate of `count` batches, after `skip` that pay for starting up."""
    iterator = iter(batches)
    for _ in range(skip):
        next(iterator)
    started = time.perf_counter()
    for _ in range(count):
        next(iterator)
    return count * batch_size / (time.perf_counter() - started)


@contextlib.contextmanager
def in_a_process(
    command: Sequence[object], environment: Mapping[str, str]
) -> Iterator[Callable[[str], Contender]]:
    """Contenders by name, in a process that prints a line when ready, and one for each turn."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), env=environment, **pipes) as process:

        def turn(name: str) -> float:
            print(name, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        process.stdout.readline()
        yield lambda name: lambda: turn(name)


def lockstep_input(recipe: str, data: str | None, *bindings: str) -> tf.data.Dataset:
    """The batches exactly as a run gets them, with the order's guarantees on."""
    parsed = config.parse([recipe], ["DataOptions.holdout = 0", *bindings])
    task, settings = parsed.task(), parsed.settings()
    opened = sources.open_sources(task, data, None, settings)
    prepare_task(task, opened, None)
    feed = training_feed(task, opened.train, settings, settings.global_batch_size)
    return on_one_host(task, feed.plan)


def lockstep_parts(recipe: str, data: str | None, *bindings: str) -> Assembly:
    parsed = config.parse([recipe], ["DataOptions.holdout = 0", *bindings])
    task, settings = parsed.task(), parsed.settings()
    return assemble(
        task, sources.open_sources(task, data, None, settings), settings, strategy.local()
    )
