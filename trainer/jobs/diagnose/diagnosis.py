"""Timing input, the step and both, and ranking what would help."""

import dataclasses
import math
import tempfile
from typing import Any

from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.dataset import Data
from tasks.base import Task
from trainer.cluster.strategy import Hardware, connect
from trainer.jobs.diagnose import remedies, stages
from trainer.jobs.diagnose.bench import Bench
from trainer.jobs.setup import memory, sources
from trainer.jobs.setup.assembly import assemble
from trainer.settings import Settings

_CLEAR_MARGIN = 1.25
_WORTHWHILE_GAIN = 1.1  # Less than this is within the noise of a few seconds' measuring.


def diagnose(
    task: Task,
    data: Data | None,
    settings: Settings,
    hardware: Hardware,
    seconds: float,
    target: float | None,
) -> dict[str, Any]:
    cluster = connect(hardware)
    if cluster.workers > 1 or cluster.remote_input:
        raise UserError("diagnose measures one machine. Run it on one host, with --target.")
    opened = sources.open_sources(task, data, None, settings)
    parts = assemble(task, opened, settings, cluster)
    with (
        tempfile.TemporaryDirectory() as scratch,
        memory.advising(parts.microbatch),
        sources.naming_bad_examples(opened, parts.order, lambda: range(0)),
    ):
        bench = Bench(parts, seconds, scratch)
        say("Timing the input, the step, and both together...")
        # Buffers can hide slow storage for longer than we measure, so reading is timed apart.
        read_rate = math.inf if bench.source is None else bench.reading()
        in_memory = (
            bench.plan(bench.sample())
            if bench.source is not None and not bench.source.needs_python
            else bench.plan()
        )
        alone = bench.input_alone(in_memory)
        input_rate, compute_rate = min(read_rate, alone.rate), bench.step_alone()
        unhindered = bench.together(in_memory)
        rate = min(read_rate, unhindered)
        verdict = "balanced"
        if max(input_rate, compute_rate) > _CLEAR_MARGIN * min(input_rate, compute_rate):
            verdict = "input-bound" if input_rate < compute_rate else "compute-bound"

        say("Timing each stage, and trying remedies...")
        found = [] if bench.source is None else stages.measure(bench, read_rate)
        tried = []
        if verdict != "compute-bound":
            tried += [
                *remedies.for_input(bench, sources.location(data), read_rate, unhindered),
                remedies.more_hosts(compute_rate),
            ]
        if verdict != "input-bound":
            tried += remedies.for_compute(bench, scratch)

    advice = [
        {**dataclasses.asdict(remedy), "gain": remedy.examples_per_second / rate}
        for remedy in tried
    ]
    result = {
        "verdict": verdict,
        "hardware": cluster.description,
        "input_examples_per_second": input_rate,
        "compute_examples_per_second": compute_rate,
        "examples_per_second": rate,
        "stages": found,
        "advice": sorted(
            (a for a in advice if a["gain"] >= _WORTHWHILE_GAIN),
            key=lambda a: (not a["measured"], -a["gain"]),
        ),
    }
    if target:
        stored = None if bench.source is None else target * bench.source.example_bytes / 1e6
        result["target"] = {
            "examples_per_second": target,
            "cores": math.ceil(target * alone.cpu_seconds),
            "megabytes_per_second": stored,
        }
    return result
