"""Checking that the job could run on a TPU pod, as far as that can be told without one."""

import importlib.metadata
import importlib.util
import json
import pathlib
import re
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from data_io import pipeline
from data_io.base import extras
from data_io.base.errors import UserError, abridged, require_choice
from data_io.pipeline import ONLY_HOST, Batch, blank_batch
from trainer.engine import steps
from trainer.engine.evaluation.eval_step import eval_step
from trainer.engine.gradients import choose_gradient_method
from trainer.jobs.check.rehearsal import BATCH_SIZE, CheckFailed, Rehearsal
from trainer.jobs.check.stand_in_tpu import stand_in_tpu
from trainer.jobs.setup.assembly import Assembly
from trainer.jobs.setup.virtual_batches import default_size
from trainer.model import graphs

StepFunction = Callable[[Batch], object]


class Chip(NamedTuple):
    """A kind of TPU chip, by the names that the compiler knows it by."""

    planner: str
    accelerator: str
    memory_bytes: int


CHIPS = {"v5e": Chip("v5e:2x2", "v5litepod-4", 16 << 30)}
# The compiler is told to ask no server. Where Linux allows, it could not reach one either.
_WITHOUT_A_NETWORK = ["unshare", "--user", "--map-root-user", "--net"]
_IGNORE_EXTERNAL_STATE = 1  # A value of `DatasetToGraphV2`'s `external_state_policy`.


def check_tracing(rehearsal: Rehearsal) -> str:
    """Checks that the input needs no Python, and that the steps suit XLA and a TPUStrategy."""
    _require_no_python_in_input(rehearsal)
    for name, step in step_functions(rehearsal.assembly).items():
        _require_compilable(name, step, rehearsal.assembly)

    on_tpu = rehearsal.build_copy(stand_in_tpu(), precision="auto")

    def run_steps(batch: Batch) -> None:
        for step in step_functions(on_tpu).values():
            on_tpu.cluster.strategy.run(step, (batch,))

    tf.function(run_steps).get_concrete_function(blank_batch(on_tpu.spec, on_tpu.microbatch_size))

    source = rehearsal.assembly.training_input.source
    advice = " For a pod, `lockstep pack` the data first." if source and source.needs_python else ""
    return f"Its steps trace under a TPUStrategy in bfloat16, and XLA takes them.{advice}"


def _require_no_python_in_input(rehearsal: Rehearsal) -> None:
    """Python that only reads the data is allowed, since packing the data does away with it."""
    assembly = rehearsal.assembly
    ops_in_reading = []
    if assembly.training_input.source is not None:
        ops_in_reading = _python_ops(pipeline.read(ONLY_HOST, assembly.plan()))
    all_ops = _python_ops(rehearsal.dataset())
    if len(all_ops) > len(ops_in_reading):
        task_ops = set(all_ops) - set(ops_in_reading)
        raise CheckFailed(
            f"The input calls Python ({abridged(task_ops or all_ops, 3)}), which a "
            "pod's hosts cannot run. Use TensorFlow's ops in `preprocess` and `input_fn`."
        )


def _python_ops(dataset: tf.data.Dataset) -> list[str]:
    serialized = tf.raw_ops.DatasetToGraphV2(
        input_dataset=tf.data.experimental.to_variant(dataset),
        external_state_policy=_IGNORE_EXTERNAL_STATE,
    )
    return graphs.python_ops(tf.compat.v1.GraphDef.FromString(serialized.numpy()))


def _require_compilable(name: str, step: StepFunction, assembly: Assembly) -> None:
    try:
        _compiler_ir(step, assembly, BATCH_SIZE, "hlo")
    except (ValueError, tf.errors.OpError) as error:
        message = getattr(error, "message", str(error))
        unsupported_ops = re.findall(r"(\w+) \(No registered", message)
        first_line = message.partition("\n")[0][:300]
        cause = abridged(set(unsupported_ops or [first_line]))
        raise CheckFailed(f"XLA, and so a TPU, cannot compile {name}: {cause}") from error


def step_functions(assembly: Assembly) -> dict[str, StepFunction]:
    """One replica's "training" and "evaluation" steps, as functions of a microbatch."""
    task = assembly.task
    network = assembly.network
    global_batch_size = assembly.settings.global_batch_size
    method = choose_gradient_method(task, network, global_batch_size)
    summation = method.summation

    def training(batch: Batch) -> steps.StepResult:
        for objectives in network.update_groups:
            summands = method.compute_gradients(objectives, batch)
            result = steps.train_step(assembly.state, objectives, lambda: summands, summation)  # noqa: B023
        return result

    def evaluation(batch: Batch) -> object:
        return eval_step(task, network, batch, global_batch_size)

    return {"training": training, "evaluation": evaluation}


def _compiler_ir(step: StepFunction, assembly: Assembly, batch_size: int, stage: str) -> str:
    compiled = tf.function(step, jit_compile=True)
    return compiled.experimental_get_compiler_ir(blank_batch(assembly.spec, batch_size))(stage)


# Memory, by the real compiler.


class _Fit(NamedTuple):
    microbatch_size: int
    needed_bytes: int


def require_compiler(tpu_type: str) -> None:
    """Refuses an unknown kind of chip, or a machine without the TPU compiler."""
    require_choice("The TPU type", tpu_type, CHIPS)
    if importlib.util.find_spec("jax") and importlib.util.find_spec("libtpu"):
        return
    if sys.version_info < (3, 11):
        fix = "It needs Python 3.11 or later. Install Lockstep with that, and check there."
    elif any(importlib.metadata.distributions(name="tensorflow-tpu")):
        fix = "It would replace the libtpu that tensorflow-tpu needs. Check on another machine."
    else:
        fix = f"Run: {extras.install_command('tpu-compiler')}"
    raise UserError(f"The TPU compiler is not installed. {fix}")


def check_memory(rehearsal: Rehearsal, tpu_type: str) -> str:
    """Finds the largest microbatch that fits on a chip, and checks that the run's is no larger."""
    settings = rehearsal.real_settings
    batch_size = settings.global_batch_size
    assembly = rehearsal.build_copy(
        precision=settings.precision_on("TPU"),
        global_batch_size=batch_size,
        virtual_batch_size=settings.virtual_batch_size or default_size(batch_size),
    )
    fit = _largest_fit(assembly, tpu_type)

    chip = f"a {tpu_type} chip, which has {CHIPS[tpu_type].memory_bytes / 1e6:,.0f} MB"
    if fit is None:
        raise CheckFailed(f"No microbatch fits on {chip}. Try Settings.recompute = True.")
    size = fit.microbatch_size
    finding = f"A microbatch of {size} needs {fit.needed_bytes / 1e6:,.0f} MB on {chip}."
    if isinstance(settings.microbatch_size, int) and settings.microbatch_size > size:
        raise CheckFailed(f"MICROBATCH_SIZE {settings.microbatch_size} does not fit. {finding}")
    if size == batch_size:
        return f"{finding} That is the whole batch."
    return (
        f"{finding} It is the largest that fits and divides {batch_size}, so use it or "
        f"{batch_size // size} chips."
    )


def _largest_fit(assembly: Assembly, tpu_type: str) -> _Fit | None:
    """Tries the largest microbatch first, and then bisects the other possible ones."""
    batch_size = assembly.settings.global_batch_size
    step = step_functions(assembly)["training"]
    # Microbatches add their gradients up in a further copy of the weights.
    accumulator_bytes = sum(
        variable.shape.num_elements() * variable.dtype.size
        for variable in assembly.network.trainable.values()
    )

    best = None
    candidates = list(assembly.microbatch_planner.options())
    size = candidates[-1]
    while True:
        bytes_by_purpose = compiled_sizes(step, assembly, size, tpu_type)
        needed_bytes = sum((bytes_by_purpose or {}).values())
        if size < batch_size:
            needed_bytes += accumulator_bytes
        if bytes_by_purpose and needed_bytes <= CHIPS[tpu_type].memory_bytes:
            best = _Fit(size, needed_bytes)
            candidates = [larger for larger in candidates if larger > size]
        else:
            candidates = [smaller for smaller in candidates if smaller < size]
        if not candidates:
            return best
        size = candidates[len(candidates) // 2]


def compiled_sizes(
    step: StepFunction,
    assembly: Assembly,
    batch_size: int,
    tpu_type: str,
    python: str = sys.executable,
) -> dict[str, int] | None:
    """Compiles a step for one chip, in another process.

    Args:
        step: One of `step_functions`.
        assembly: The job that the step belongs to.
        batch_size: How many examples the chip gets at once.
        tpu_type: A key of `CHIPS`.
        python: An interpreter that has `jax[tpu]`.

    Returns:
        The bytes that the step needs, by what they are for, or None if the chip has too few.

    Raises:
        CheckFailed: If the compiler fails for any other reason.
    """
    chip = CHIPS[tpu_type]
    script = str(pathlib.Path(__file__).with_name("tpu_compiler.py"))
    command = [str(python), "-P", script, chip.planner, chip.accelerator]
    isolation_test = subprocess.run(["env", *_WITHOUT_A_NETWORK, "true"], capture_output=True)
    if isolation_test.returncode == 0:
        command = [*_WITHOUT_A_NETWORK, *command]

    program = _compiler_ir(step, assembly, batch_size, "stablehlo")
    compiler = subprocess.run(command, input=program, capture_output=True, text=True)
    if compiler.returncode:
        raise CheckFailed(f"The compiler failed: {compiler.stderr.strip()[-400:]}")
    return json.loads(compiler.stdout)
