"""The checks, in order. One that fails does not stop the others."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator

from data_io.base.console import hushed
from data_io.base.errors import RunFailed, UserError
from data_io.dataset import Data
from tasks.base import Task
from trainer.cluster.strategy import Hardware, connect
from trainer.jobs.check import learning, storing, tpu
from trainer.jobs.check.rehearsal import Failed, NotRun, Rehearsal
from trainer.jobs.check.topology import Topologies
from trainer.jobs.setup import sources
from trainer.model.building import preserving_global_state
from trainer.settings import Settings


@dataclasses.dataclass(frozen=True)
class Check:
    """The result of one check, with a sentence on what it found."""

    ok: bool | None  # None if it could not be run.
    detail: str


@dataclasses.dataclass(frozen=True)
class Checks:
    """The results of all the checks that were tried, by name and in order."""

    checks: dict[str, Check]

    @property
    def ok(self) -> bool:
        return all(one.ok is not False for one in self.checks.values())


@preserving_global_state()
def check(
    task: Task | Callable[[], Task],
    data: Data | None,
    settings: Settings,
    *,
    tpu_type: str | None = None,
    on_check: Callable[[str, Check], None] = lambda name, one: None,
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
        tpu_type: A kind of chip, such as "v5e". The TPU compiler then finds the largest microbatch
            that fits on it. This needs the extra `tpu-compiler`, and no TPU.
        on_check: It is called with the name and the result of each check, as that check ends.

    Returns:
        The results. `ok` is true if none failed, and `checks` has each one's `ok` and `detail`.

    Raises:
        UserError: If `tpu_type` is unknown, or the TPU compiler is not installed.
    """
    if tpu_type:
        tpu.require_compiler(tpu_type)
    with contextlib.suppress(UserError):  # The check of replicas then says why it is not run.
        connect(Hardware(cpu_replicas=2))
    found: dict[str, Check] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, one in _run(task, data, settings, tpu_type, scratch):
            on_check(name, found.setdefault(name, one))
    return Checks(found)


def _run(
    task: Task | Callable[[], Task],
    data: Data | None,
    settings: Settings,
    tpu_type: str | None,
    scratch: str,
) -> Iterator[tuple[str, Check]]:
    jobs: list[Rehearsal] = []

    def open_data() -> str:
        jobs.append(Rehearsal(task, data, settings, scratch))
        train, validation = jobs[0].sources.train, jobs[0].sources.validation
        for source in filter(None, (train, validation)):
            source.check()
        if train is None:
            return "The task has its own."
        return f"{len(train):,} training and {len(validation or ()):,} validation examples."

    def build() -> str:
        jobs[0].build()
        variables = jobs[0].parts.state.network.trainable.values()
        return f"{sum(x.shape.num_elements() for x in variables):,} trainable weights."

    for name, first in (("data", open_data), ("model", build)):
        yield name, (one := _attempt(first))
        if not one.ok:
            return
    job, topologies = jobs[0], Topologies(jobs[0])
    others = {
        "loss": lambda: learning.loss(job),
        "gradients": lambda: learning.gradients(job),
        "microbatches": topologies.microbatches,
        "replicas": topologies.replicas,
        "evaluation": lambda: storing.evaluation(job),
        "resume": lambda: storing.resume(job),
        "export": lambda: storing.export(job),
        "tpu": lambda: tpu.traces(job),
        **({"tpu_memory": lambda: tpu.memory(job, tpu_type)} if tpu_type else {}),
    }
    for name, other in others.items():
        with hushed():  # Each further copy of the model would give the first one's notices again.
            one = _attempt(functools.partial(_naming_bad_examples, job, other))
        yield name, one


def _naming_bad_examples(job: Rehearsal, function: Callable[[], str]) -> str:
    with sources.naming_bad_examples(job.sources, job.parts.order, lambda: range(0)):
        return function()


def _attempt(function: Callable[[], str]) -> Check:
    try:
        return Check(True, function())
    except NotRun as reason:
        return Check(None, str(reason))
    except (UserError, RunFailed) as error:
        return Check(False, error.message)
    except Failed as error:
        return Check(False, str(error))
    except Exception as error:  # Finding these in the user's code is what a rehearsal is for.
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        return Check(False, f"{type(error).__name__}: {' '.join(lines)[-600:]}")
