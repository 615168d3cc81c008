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
from data_io.sources import protocols, sizes
from data_io.sources.source import Source
from tasks.base import Task
from tasks.protocols import Reporting
from trainer.jobs.diagnose.bench import Bench
from trainer.jobs.setup.assembly import assemble

_PARALLELISM_FACTOR = 4
_SPARE_RESOLUTION = 1.5  # Stored images keep this much more than the model takes, for cropping.
_SIDE_MULTIPLE = 32
_CACHE_SIZES = [1 << bits for bits in range(20, 64)]


@dataclasses.dataclass(frozen=True)
class Remedy:
    """A change that was tried. Its fields are keys of the `advice` in `diagnose --json`."""

    name: str
    examples_per_second: float
    note: str
    binding: str | None = None  # Each remedy has either a gin binding or a shell command.
    command: str | None = None
    same_results: bool = False  # Only these are written to a gin file.
    measured: bool = True  # If not, the rate is an upper bound.


def for_input(
    bench: Bench, data_path: str | None, storage_rate: float, rate_from_memory: float
) -> Iterator[Remedy]:
    """Tries the changes that could speed up this run's input.

    Args:
        bench: The run.
        data_path: Where its data is, for the commands that are suggested.
        storage_rate: The rate of reading alone.
        rate_from_memory: The rate of the whole run when storage is no limit.
    """
    source = bench.source
    if source is None:
        return
    pack_command = f"lockstep pack --input={shlex.quote(data_path or 'DATA')} --output=PACKED"
    spare_bytes = int(psutil.virtual_memory().available / 2)

    if storage_rate < 2 * rate_from_memory and not source.needs_python:
        yield from _for_slow_storage(bench, source, rate_from_memory, spare_bytes, pack_command)
    if not bench.assembly.task.vectorized:
        threads = _PARALLELISM_FACTOR * max(core_count(), bench.plan().parallelism)
        yield Remedy(
            "map parallelism",
            min(storage_rate, bench.training_rate(bench.plan(map_parallelism=threads))),
            "Helps when preprocessing waits on something.",
            binding=f"InputOptions.map_parallelism = {threads}",
            same_results=True,
        )
    if bench.has_encoded_images:
        yield from _decoded_cache(bench, source, spare_bytes)
        yield from _repacked_images(bench, pack_command, storage_rate)


def _for_slow_storage(
    bench: Bench, source: Source, rate_from_memory: float, spare_bytes: int, pack_command: str
) -> Iterator[Remedy]:
    options = bench.assembly.settings.input
    requests = _PARALLELISM_FACTOR * options.read_parallelism
    yield Remedy(
        "read parallelism",
        min(rate_from_memory, bench.storage_rate(read_parallelism=requests)),
        "Keeps more requests in flight.",
        binding=f"InputOptions.read_parallelism = {requests}",
        same_results=True,
    )
    if not sizes.fits_in(source, options.cache_bytes) and sizes.fits_in(source, spare_bytes):
        cache_bytes = next(size for size in _CACHE_SIZES if sizes.fits_in(source, size))
        note = "Reads the data once, and keeps it in memory."
        yield _larger_cache("cache", rate_from_memory, note, cache_bytes)
    if with_defaults(source, protocols.Storage).compressed:
        yield Remedy(
            "resharding",
            rate_from_memory,
            "Uncompressed shards can be read from any place. Train on PACKED.",
            command=pack_command,
        )


def _larger_cache(name: str, rate: float, note: str, cache_bytes: int) -> Remedy:
    binding = f"InputOptions.cache_bytes = {cache_bytes}"
    return Remedy(name, rate, note, binding=binding, same_results=True)


def _decoded_cache(bench: Bench, source: Source, spare_bytes: int) -> Iterator[Remedy]:
    """Tries a cache of every image, in its file and at each of its scales, if there is room."""
    mean_pixels = bench.image_sizes().prod(axis=1).mean()
    bytes_per_image = 2 * source.example_bytes + 4 * mean_pixels
    cache_bytes = 1 << math.ceil(math.log2(len(source) * bytes_per_image))
    if bench.assembly.settings.input.cache_bytes < cache_bytes <= spare_bytes:
        rate = bench.training_rate(bench.plan(bench.sample(), cache_bytes=cache_bytes))
        note = "After the first epochs, the native kernel decodes nothing."
        yield _larger_cache("decoded cache", rate, note, cache_bytes)


def _repacked_images(bench: Bench, pack_command: str, storage_rate: float) -> Iterator[Remedy]:
    """Tries storing the images decoded, and smaller if they are far larger than the model's."""
    max_side = _sufficient_side(bench)
    if max_side:
        pack_command += f" --max_side={max_side}"

    def try_packing(name: str, *, decoded: bool) -> Remedy:
        sample = bench.sample(max_side, decoded=decoded)
        growth = sample.example_bytes / bench.sample().example_bytes
        rate = min(storage_rate / growth, bench.training_rate(bench.plan(sample)))
        caveat = " Detail beyond that size is lost." if max_side else ""
        note = f"Takes {growth:.2g} times the space.{caveat} Train on PACKED."
        command = f"{pack_command} --decoded" if decoded else pack_command
        return Remedy(name, rate, note, command=command)

    yield try_packing("decoded storage", decoded=True)
    if max_side:
        yield try_packing("smaller stored images", decoded=False)


def _sufficient_side(bench: Bench) -> int | None:
    """The longest side that stored images need, or None if most of them are no larger."""
    shapes = [spec.shape for spec in tf.nest.flatten(bench.assembly.spec.features)]
    input_sides = [max(shape[1:3]) for shape in shapes if shape.rank == 4]
    if not input_sides:
        return None
    side = _SIDE_MULTIPLE * math.ceil(max(input_sides) * _SPARE_RESOLUTION / _SIDE_MULTIPLE)
    return side if np.median(bench.image_sizes().max(axis=1)) > side else None


def more_hosts(step_rate: float) -> Remedy:
    """With enough machines for the input, only the step limits a run."""
    return Remedy(
        "more hosts or the tf.data service",
        step_rate,
        "At most this, with enough cores elsewhere. Then train with --data_service=HOST:5050.",
        command="lockstep data_service --host=HOST",
        measured=False,
    )


def for_compute(bench: Bench) -> Iterator[Remedy]:
    """Tries the changes that could speed up this run's step. Each builds the model anew."""
    task = bench.assembly.task
    settings = bench.assembly.settings
    is_on_gpu = bench.assembly.cluster.device == "GPU"
    if settings.recompute:
        yield Remedy(
            "no recomputation",
            _rate_with(bench, task, recompute=False),
            "Needs more memory.",
            binding="Settings.recompute = False",
            same_results=True,
        )
    if is_on_gpu and not settings.xla:
        yield Remedy(
            "XLA",
            _rate_with(bench, task, xla=True),
            "Changes only rounding.",
            binding="Settings.xla = True",
            same_results=True,
        )
    if is_on_gpu and settings.precision in ("auto", "float32"):
        yield Remedy(
            "mixed precision",
            _rate_with(bench, task, precision="float16"),
            "Computes in 16 bits.",
            binding="Settings.precision = 'float16'",
        )
    for variant in with_defaults(task, Reporting).cheaper_variants():
        rate = _rate_with(bench, variant.task)
        yield Remedy(variant.name, rate, variant.note, binding=variant.binding)


def _rate_with(bench: Bench, task: Task, **changed_settings: Any) -> float:
    settings = dataclasses.replace(bench.assembly.settings, **changed_settings)
    assembly = assemble(task, bench.assembly.sources, settings, bench.assembly.cluster)
    changed_bench = Bench(assembly, bench.seconds, bench.scratch)
    return changed_bench.training_rate(changed_bench.plan())
