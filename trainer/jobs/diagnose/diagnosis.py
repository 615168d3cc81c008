"""`diagnose`, which times the input, the step and both together, and ranks what would help."""

import dataclasses
import math
import tempfile
from collections.abc import Sequence
from typing import Any

from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.dataset import Data
from tasks.base import Task
from trainer.cluster.strategy import Hardware, connect
from trainer.jobs.diagnose import remedies
from trainer.jobs.diagnose.bench import Bench
from trainer.jobs.diagnose.remedies import Remedy
from trainer.jobs.diagnose.stages import measure_stages
from trainer.jobs.setup import memory
from trainer.jobs.setup.assembly import assemble
from trainer.jobs.setup.bad_examples import naming_bad_examples
from trainer.jobs.setup.sources import data_path, open_sources
from trainer.settings import Settings

_INPUT_BOUND = "input-bound"
_COMPUTE_BOUND = "compute-bound"
_CLEAR_MARGIN = 1.25
_WORTHWHILE_GAIN = 1.1  # Less than this is within the noise of a few seconds' measuring.


@dataclasses.dataclass(frozen=True)
class _Rates:
    """Examples per second.

    Buffers can hide slow storage for longer than a measurement lasts. So storage is timed apart,
    and all else on data that is in memory.
    """

    storage: float
    input_from_memory: float
    step: float
    training_from_memory: float
    cpu_seconds_per_example: float  # Of the input alone, summed over all cores.

    @property
    def input(self) -> float:
        return min(self.storage, self.input_from_memory)

    @property
    def overall(self) -> float:
        return min(self.storage, self.training_from_memory)

    @property
    def verdict(self) -> str:
        if self.step > _CLEAR_MARGIN * self.input:
            return _INPUT_BOUND
        if self.input > _CLEAR_MARGIN * self.step:
            return _COMPUTE_BOUND
        return "balanced"


def diagnose(
    task: Task,
    data: Data | None,
    settings: Settings,
    hardware: Hardware,
    seconds: float,
    target: float | None,
) -> dict[str, Any]:
    """Finds out what limits a run on this machine, and tries remedies. It leaves no run behind.

    Args:
        task: As for `train`.
        data: As for `train`.
        settings: Those of the real run.
        hardware: The devices of this machine.
        seconds: About how long each measurement takes.
        target: A rate in examples per second. The result then says what its input would need.

    Returns:
        What `lockstep diagnose --json` prints.

    Raises:
        UserError: If the hardware has several machines, or if `train` would refuse the job.
    """
    cluster = connect(hardware)
    if cluster.workers > 1 or cluster.remote_input:
        raise UserError("diagnose measures one machine. Run it on one host, with --target.")
    sources = open_sources(task, data, None, settings)
    assembly = assemble(task, sources, settings, cluster)
    with (
        tempfile.TemporaryDirectory() as scratch,
        memory.explaining_out_of_memory(assembly.microbatch_size),
        naming_bad_examples(
            sources.validation, train=assembly.training_input.source, order=assembly.order
        ),
    ):
        bench = Bench(assembly, seconds, scratch)
        say("Timing the input, the step, and both together...")
        rates = _measure_rates(bench)
        say("Timing each stage, and trying remedies...")
        stages = [] if bench.source is None else measure_stages(bench, rates.storage)
        tried_remedies = _try_remedies(bench, rates, data_path(data))

    diagnosis = {
        "verdict": rates.verdict,
        "hardware": cluster.description,
        "input_examples_per_second": rates.input,
        "compute_examples_per_second": rates.step,
        "examples_per_second": rates.overall,
        "stages": stages,
        "advice": _rank_advice(tried_remedies, rates.overall),
    }
    if target:
        megabytes = None if bench.source is None else target * bench.source.example_bytes / 1e6
        diagnosis["target"] = {
            "examples_per_second": target,
            "cores": math.ceil(target * rates.cpu_seconds_per_example),
            "megabytes_per_second": megabytes,
        }
    return diagnosis


def _measure_rates(bench: Bench) -> _Rates:
    storage_rate = math.inf if bench.source is None else bench.storage_rate()
    can_sample = bench.source is not None and not bench.source.needs_python
    plan = bench.plan(bench.sample()) if can_sample else bench.plan()
    input_speed = bench.input_speed(plan)
    return _Rates(
        storage=storage_rate,
        input_from_memory=input_speed.rate,
        step=bench.step_rate(),
        training_from_memory=bench.training_rate(plan),
        cpu_seconds_per_example=input_speed.cpu_seconds,
    )


def _try_remedies(bench: Bench, rates: _Rates, path: str | None) -> list[Remedy]:
    tried: list[Remedy] = []
    if rates.verdict != _COMPUTE_BOUND:
        tried += remedies.for_input(bench, path, rates.storage, rates.training_from_memory)
        tried.append(remedies.more_hosts(rates.step))
    if rates.verdict != _INPUT_BOUND:
        tried += remedies.for_compute(bench)
    return tried


def _rank_advice(tried: Sequence[Remedy], present_rate: float) -> list[dict[str, Any]]:
    """Keeps the remedies that are worth it: measured ones first, and the largest gain first."""
    advice = []
    for remedy in tried:
        gain = remedy.examples_per_second / present_rate
        if gain >= _WORTHWHILE_GAIN:
            advice.append({**dataclasses.asdict(remedy), "gain": gain})
    return sorted(advice, key=lambda entry: (not entry["measured"], -entry["gain"]))
