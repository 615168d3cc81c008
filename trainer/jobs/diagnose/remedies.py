"""Trying what might speed a run up. Each gain is measured with the model training."""

import dataclasses
import math
import shlex
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import tensorflow as tf

from data_io.base.optional import with_defaults
from data_io.base.parallel import core_count
from tasks.protocols import (
    Reporting,
)
from trainer.jobs.diagnose.bench import Bench
from trainer.jobs.setup.assembly import assemble

_SPARE_RESOLUTION = 1.5  # Stored images keep this much more than the model takes, for cropping.


@dataclasses.dataclass(frozen=True)
class Remedy:
    name: str
    examples_per_second: float
    note: str
    binding: str | None = None
    command: str | None = None
    same_results: bool = False  # Only these are written to a gin file.
    measured: bool = True


def for_input(
    bench: Bench, data: str | None, read_rate: float, unhindered: float
) -> Iterator[Remedy]:
    """`unhindered` is the whole run's speed when storage is no limit."""
    options, source = bench.parts.settings.input, bench.source
    if source is None:
        return
    pack = f"lockstep pack --input={shlex.quote(data or 'DATA')} --output=PACKED"
    room = int(psutil.virtual_memory().available / 2)
    if read_rate < 2 * unhindered and not source.needs_python:
        more = 4 * options.read_parallelism
        rate = min(unhindered, bench.reading(read_parallelism=more))
        yield Remedy(
            "read parallelism",
            rate,
            "Keeps more requests in flight.",
            f"InputOptions.read_parallelism = {more}",
            same_results=True,
        )
        if not source.fits_in(options.cache_bytes) and source.fits_in(room):
            size = next(1 << bits for bits in range(20, 64) if source.fits_in(1 << bits))
            yield _larger_cache(
                "cache", unhindered, "Reads the data once, and keeps it in memory.", size
            )
        if source.compressed:
            yield Remedy(
                "resharding",
                unhindered,
                "Uncompressed shards can be read from any place. Train on PACKED.",
                command=pack,
            )
    if not bench.parts.task.vectorized:
        threads = 4 * max(core_count(), bench.plan().parallelism)
        rate = min(read_rate, bench.together(bench.plan(map_parallelism=threads)))
        yield Remedy(
            "map parallelism",
            rate,
            "Helps when preprocessing waits on something.",
            f"InputOptions.map_parallelism = {threads}",
            same_results=True,
        )
    if bench.has_encoded_images:
        yield from _kept_decoded(bench, room)
        yield from _other_storage(bench, pack, read_rate)


def _larger_cache(name: str, rate: float, note: str, size: int) -> Remedy:
    return Remedy(name, rate, note, f"InputOptions.cache_bytes = {size}", same_results=True)


def _kept_decoded(bench: Bench, room: int) -> Iterator[Remedy]:
    """If the machine has room for every image, in its file and at each of its scales."""
    assert bench.source is not None
    each = 2 * bench.source.example_bytes + 4 * bench.sizes().prod(axis=1).mean()
    size = 1 << math.ceil(math.log2(len(bench.source) * each))
    if bench.parts.settings.input.cache_bytes < size <= room:
        plan = bench.plan(bench.sample())
        plan = dataclasses.replace(
            plan, options=dataclasses.replace(plan.options, cache_bytes=size)
        )
        note = "After the first epochs, the native kernel decodes nothing."
        yield _larger_cache("decoded cache", bench.together(plan), note, size)


def _other_storage(bench: Bench, pack: str, read_rate: float) -> Iterator[Remedy]:
    shapes = [
        spec.shape for spec in tf.nest.flatten(bench.parts.spec.features) if spec.shape.rank == 4
    ]
    side = max(
        (32 * math.ceil(max(shape[1:3]) * _SPARE_RESOLUTION / 32) for shape in shapes), default=None
    )
    if side and np.median(bench.sizes().max(axis=1)) <= side:
        side = None
    shrink = f" --max_side={side}" if side else ""
    choices = {"decoded storage": (True, f"{shrink} --decoded")}
    if side:
        choices["smaller stored images"] = (False, shrink)
    for name, (decoded, flags) in choices.items():
        sample = bench.sample(side, decoded)
        growth = sample.example_bytes / bench.sample().example_bytes
        rate = min(read_rate / growth, bench.together(bench.plan(sample)))
        loss = " Detail beyond that size is lost." if side else ""
        yield Remedy(
            name,
            rate,
            f"Takes {growth:.2g} times the space.{loss} Train on PACKED.",
            command=pack + flags,
        )


def more_hosts(compute_rate: float) -> Remedy:
    return Remedy(
        "more hosts or the tf.data service",
        compute_rate,
        "At most this, with enough cores elsewhere. Then train with --data_service=HOST:5050.",
        command="lockstep data_service --host=HOST",
        measured=False,
    )


def for_compute(bench: Bench, scratch: str) -> Iterator[Remedy]:
    parts = bench.parts
    task, settings = parts.task, parts.settings

    def speed(task: Any = task, **changes: Any) -> float:
        other = Bench(
            assemble(task, parts.sources, dataclasses.replace(settings, **changes), parts.cluster),
            bench.seconds,
            scratch,
        )
        return other.together(other.plan())

    if settings.recompute:
        yield Remedy(
            "no recomputation",
            speed(recompute=False),
            "Needs more memory.",
            "Settings.recompute = False",
            same_results=True,
        )
    if parts.cluster.device == "GPU" and not settings.xla:
        yield Remedy(
            "XLA",
            speed(xla=True),
            "Changes only rounding.",
            "Settings.xla = True",
            same_results=True,
        )
    if parts.cluster.device == "GPU" and settings.precision in ("auto", "float32"):
        yield Remedy(
            "mixed precision",
            speed(precision="float16"),
            "Computes in 16 bits.",
            "Settings.precision = 'float16'",
        )
    for variant in with_defaults(task, Reporting).cheaper_variants():
        yield Remedy(variant.name, speed(variant.task), variant.note, variant.binding)
