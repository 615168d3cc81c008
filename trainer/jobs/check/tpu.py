"""Whether the job could run on a TPU pod, as far as that can be told without one."""

import functools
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
from data_io.base.errors import UserError, abridged, require_choice
from data_io.pipeline import ONLY_HOST, Batch, blank_batch
from trainer.cluster import rehearsal
from trainer.engine import steps
from trainer.engine.evaluation.eval_step import eval_step
from trainer.engine.gradients import choose_gradient_method
from trainer.jobs import extras
from trainer.jobs.check.rehearsal import BATCH, Failed, Rehearsal
from trainer.jobs.setup.assembly import Assembly
from trainer.model import graphs
from trainer.settings import divisors


class Chip(NamedTuple):
    topology: str
    accelerator: str
    gibibytes: int


CHIPS = {"v5e": Chip("v5e:2x2", "v5litepod-4", 16)}
# The compiler is told to ask no server. Where Linux allows, it could not reach one either.
_WITHOUT_A_NETWORK = ["unshare", "--user", "--map-root-user", "--net"]


def traces(job: Rehearsal) -> str:
    def python_ops(dataset: tf.data.Dataset) -> list[str]:
        variant = tf.data.experimental.to_variant(dataset)
        text = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1).numpy()
        return graphs.python_ops(tf.compat.v1.GraphDef.FromString(text))

    source = job.parts.feed.source
    reading = [] if source is None else python_ops(pipeline.read(ONLY_HOST, job.parts.plan()))
    if len(found := python_ops(job.dataset())) > len(reading):
        raise Failed(
            f"The input calls Python ({abridged(set(found) - set(reading) or found, 3)}), which a "
            "pod's hosts cannot run. Use TensorFlow's ops in `preprocess` and `input_fn`."
        )
    for name, step in steps_of(job.parts).items():
        try:
            _lowered(step, job.parts, BATCH, "hlo")
        except (ValueError, tf.errors.OpError) as error:
            text = getattr(error, "message", str(error))
            ops = re.findall(r"(\w+) \(No registered", text) or [text.partition("\n")[0][:300]]
            raise Failed(
                f"XLA, and so a TPU, cannot compile {name}: {abridged(set(ops))}"
            ) from error
    parts = job.again(rehearsal.tpu(), precision="auto")

    def on_cores(batch: Batch) -> None:
        for step in steps_of(parts).values():
            parts.cluster.strategy.run(step, (batch,))

    tf.function(on_cores).get_concrete_function(blank_batch(parts.spec, parts.microbatch))
    advice = " For a pod, `lockstep pack` the data first." if source and source.needs_python else ""
    return f"Its steps trace under a TPUStrategy in bfloat16, and XLA takes them.{advice}"


def steps_of(parts: Assembly) -> dict[str, Callable[[Batch], object]]:
    task, state, size = parts.task, parts.state, parts.settings.global_batch_size

    method = choose_gradient_method(task, state.network, size)

    def training(batch: Batch) -> steps.StepResult:
        for objectives in state.network.update_groups:
            forward_and_backward = functools.partial(method.compute_gradients, objectives, batch)
            result = steps.train_step(state, objectives, forward_and_backward)
        return result

    def evaluation(batch: Batch) -> object:
        return eval_step(task, state.network, batch, size)

    return {"training": training, "evaluation": evaluation}


def _lowered(step: Callable[[Batch], object], parts: Assembly, size: int, form: str) -> str:
    compiled = tf.function(step, jit_compile=True)
    return compiled.experimental_get_compiler_ir(blank_batch(parts.spec, size))(form)


def require_compiler(kind: str) -> None:
    require_choice("The TPU type", kind, CHIPS)
    if all(map(importlib.util.find_spec, ("jax", "libtpu"))):
        return
    fix = f"Run: {extras.install_command('tpu-compiler')}"
    if sys.version_info < (3, 11):
        fix = "It needs Python 3.11 or later. Install Lockstep with that, and check there."
    elif any(importlib.metadata.distributions(name="tensorflow-tpu")):
        fix = "It would replace the libtpu that tensorflow-tpu needs. Check on another machine."
    raise UserError(f"The TPU compiler is not installed. {fix}")


def compiled_sizes(
    step: Callable[[Batch], object],
    parts: Assembly,
    size: int,
    kind: str,
    python: str = sys.executable,
) -> dict[str, int] | None:
    """The bytes that a step needs on one chip, by what they are for. None if it has too few."""
    program = [python, "-P", pathlib.Path(__file__).with_name("tpu_compiler.py"), *CHIPS[kind][:2]]
    can_isolate = subprocess.run(["env", *_WITHOUT_A_NETWORK, "true"], capture_output=True)
    command = program if can_isolate.returncode else [*_WITHOUT_A_NETWORK, *program]
    text = _lowered(step, parts, size, "stablehlo")
    done = subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True)
    if done.returncode:
        raise Failed(f"The compiler failed: {done.stderr.strip()[-400:]}")
    return json.loads(done.stdout)


def memory(job: Rehearsal, kind: str) -> str:
    whole = job.asked.global_batch_size
    parts = job.again(precision=job.asked.precision_on("TPU"), global_batch_size=whole)
    step, room, sizes = steps_of(parts)["training"], CHIPS[kind].gibibytes << 30, divisors(whole)
    # Microbatches add their gradients up in a further copy of the weights.
    sums = sum(
        x.shape.num_elements() * x.dtype.size for x in parts.state.network.trainable.values()
    )
    best, size = None, whole
    while sizes:
        found = compiled_sizes(step, parts, size, kind)
        needed = found and sum(found.values()) + sums * (size < whole)
        if needed and needed <= room:
            best, sizes = (size, needed), [larger for larger in sizes if larger > size]
        else:
            sizes = [smaller for smaller in sizes if smaller < size]
        size = sizes[len(sizes) // 2] if sizes else 0
    chip = f"a {kind} chip, which has {room / 1e6:,.0f} MB"
    if best is None:
        raise Failed(f"Not one example fits on {chip}. Try Settings.recompute = True.")
    fits = f"A microbatch of {best[0]} needs {best[1] / 1e6:,.0f} MB on {chip}."
    if isinstance(asked := job.asked.microbatch_size, int) and asked > best[0]:
        raise Failed(f"MICROBATCH_SIZE {asked} does not fit. {fits}")
    largest = (
        f"It is the largest that fits and divides {whole}, so use it or {whole // best[0]} chips."
    )
    return f"{fits} {'That is the whole batch.' if best[0] == whole else largest}"
