"""`check`, which runs the checks in order. One that fails does not stop the others."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator

from data_io.base.console import silenced
from data_io.base.errors import RunFailed, UserError
from data_io.dataset import Data
from tasks.base import Task
from trainer.cluster.strategy import Hardware, connect, split_cpu
from trainer.jobs.check import gpu, gradient_flow, round_trips
from trainer.jobs.check.rehearsal import CheckFailed, CheckNotRun, Rehearsal
from trainer.jobs.check.topology import TopologyChecks
from trainer.jobs.check.tpu import check_memory, check_tracing, require_compiler
from trainer.jobs.setup.bad_examples import naming_bad_examples
from trainer.jobs.setup.sources import Sources
from trainer.model.building import preserving_global_state
from trainer.settings import Settings
from trainer.validation_sets import EvalData

_ERROR_CHARACTERS_SHOWN = 600


@dataclasses.dataclass(frozen=True)
class Check:
    """The result of one check, with a sentence on what it found."""

    ok: bool | None  # None if it could not be run, or is about hardware that was not asked for.
    detail: str


@dataclasses.dataclass(frozen=True)
class Checks:
    """The results of all the checks that were tried, by name and in order."""

    checks: dict[str, Check]

    @property
    def ok(self) -> bool:
        """Whether no check failed. One whose `ok` is None does not count as a failure."""
        return all(result.ok is not False for result in self.checks.values())


@preserving_global_state()
def check(
    task: Task | Callable[[], Task],
    data: Data | None,
    settings: Settings,
    *,
    eval_data: EvalData | None = None,
    tpu: bool = False,
    tpu_type: str | None = None,
    gpus: int | None = None,
    on_check: Callable[[str, Check], None] = lambda name, result: None,
) -> Checks:
    """Rehearses a job on the CPU, with a small batch, and leaves no run behind.

    It opens the data and builds the model. If both work, it checks the loss, the gradients,
    microbatches, replicas, evaluation, resuming, exporting and tracing for a TPU. A failure of one
    of those does not stop the others.

    Args:
        task: The task, or a function that makes it. A function also shows the faults of the task's
            constructor, since each copy of the model then gets a task of its own.
        data: The training data, as for `train`.
        settings: The settings of the real run.
        eval_data: What the real run validates on, as for `train`.
        tpu: Whether the job is meant for a TPU. If not, what would keep it off one is no failure.
        tpu_type: A kind of chip, such as "v5e". The TPU compiler then finds the largest microbatch
            that fits on it. This needs the extra `tpu-compiler`, and no TPU.
        gpus: Also rehearses the job as this many GPUs would run it. This needs no GPU.
        on_check: It is called with the name and the result of each check, as that check ends.

    Returns:
        The results. `ok` is true if none failed, and `checks` has each one's `ok` and `detail`.

    Raises:
        UserError: If `tpu_type` is unknown, or the TPU compiler is not installed.
    """
    if tpu_type:
        require_compiler(tpu_type)
    prepare_devices(gpus)

    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        open_data = functools.partial(Rehearsal, task, data, settings, scratch, eval_data)
        for name, result in _run_checks(open_data, tpu_type, gpus):
            if name == "tpu" and result.ok is False and not (tpu or tpu_type):
                result = Check(ok=None, detail=f"This matters only on a TPU: {result.detail}")
            results[name] = result
            on_check(name, result)
    return Checks(results)


def prepare_devices(gpus: int | None) -> None:
    """Splits the CPU into two replicas, or into a host and stand-ins for the GPUs."""
    if gpus is not None:
        gpu.require_count(gpus)
    with contextlib.suppress(UserError):  # A check that needs them then says why it is not run.
        split_cpu(1 + (gpus or 1))
        connect(Hardware(cpu_replicas=2))


def _run_checks(
    open_data: Callable[[], Rehearsal], tpu_type: str | None, gpus: int | None
) -> Iterator[tuple[str, Check]]:
    """Yields each check's name and result. All later checks need the data and the model."""
    try:
        rehearsal = open_data()
        detail = _check_data(rehearsal.sources)
    except Exception as error:
        yield "data", _result_of(error)
        return
    yield "data", Check(ok=True, detail=detail)

    try:
        rehearsal.build()
        detail = f"{rehearsal.assembly.trainable_weight_count:,} trainable weights."
    except Exception as error:
        yield "model", _result_of(error)
        return
    yield "model", Check(ok=True, detail=detail)

    for name, run_check in _checks_of_the_model(rehearsal, tpu_type, gpus).items():
        yield name, _attempt(run_check, rehearsal)


def _check_data(sources: Sources) -> str:
    for source in (sources.train, *sources.validations.values()):
        if source:
            source.check()
    if sources.train is None:
        return "The task has its own."
    validation_count = 0 if sources.validation is None else len(sources.validation)
    return f"{len(sources.train):,} training and {validation_count:,} validation examples."


def _checks_of_the_model(
    rehearsal: Rehearsal, tpu_type: str | None, gpus: int | None
) -> dict[str, Callable[[], str]]:
    topology = TopologyChecks(rehearsal)
    checks: dict[str, Callable[[], str]] = {
        "loss": functools.partial(gradient_flow.check_loss, rehearsal),
        "gradients": functools.partial(gradient_flow.check_gradients, rehearsal),
        "microbatches": topology.check_microbatches,
        "replicas": topology.check_replicas,
        "evaluation": functools.partial(round_trips.check_evaluation, rehearsal),
        "resume": functools.partial(round_trips.check_resume, rehearsal),
        "export": functools.partial(round_trips.check_export, rehearsal),
        "tpu": functools.partial(check_tracing, rehearsal),
    }
    if tpu_type:
        checks["tpu_memory"] = functools.partial(check_memory, rehearsal, tpu_type)
    if gpus:
        checks["gpus"] = functools.partial(gpu.check_gpus, rehearsal, gpus)
    return checks


def _attempt(run_check: Callable[[], str], rehearsal: Rehearsal) -> Check:
    sources = rehearsal.sources
    rows = rehearsal.assembly.training_input.source
    order = rehearsal.assembly.order
    try:
        # Each further copy of the model would print the first one's notices again.
        with silenced(), naming_bad_examples(sources.validation, train=rows, order=order):
            return Check(ok=True, detail=run_check())
    except Exception as error:
        return _result_of(error)


def _result_of(error: Exception) -> Check:
    """Any exception is a result, since finding those in the user's code is what `check` is for."""
    if isinstance(error, CheckNotRun):
        return Check(ok=None, detail=str(error))
    if isinstance(error, UserError | RunFailed):
        return Check(ok=False, detail=error.message)
    if isinstance(error, CheckFailed):
        return Check(ok=False, detail=str(error))
    message = " ".join(line.strip() for line in str(error).splitlines() if line.strip())
    return Check(ok=False, detail=f"{type(error).__name__}: {message[-_ERROR_CHARACTERS_SHOWN:]}")
