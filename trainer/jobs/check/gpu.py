"""Checking that a job would run well on GPUs, as far as that can be told without one."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import tensorflow as tf

from data_io.base.errors import UserError
from trainer.cluster import strategy
from trainer.cluster.coordination import Cluster
from trainer.internals import gpu_kernels, tf_tracing
from trainer.jobs.check.gpu_placement import Crossing, Placement
from trainer.jobs.check.rehearsal import CheckFailed, CheckNotRun, Rehearsal
from trainer.jobs.setup.assembly import Assembly
from trainer.jobs.setup.virtual_batches import with_virtual_batch_size
from trainer.model import op_origins

MAX_GPUS = 16  # Each is traced, and more than this take several machines.
_EXAMPLES_PER_GPU = 8
# A tensor with fewer elements is taken for a shape, or for a seed or a score of each example.
_LARGE_SIZE = 8 * _EXAMPLES_PER_GPU
_FAULTS_SHOWN = 8


def require_count(gpu_count: int) -> None:
    if not 1 <= gpu_count <= MAX_GPUS:
        raise UserError(f"--gpus is {gpu_count}. Give those of one machine, from 1 to {MAX_GPUS}.")


def stand_in_gpus(count: int) -> Cluster:
    """Returns a cluster whose replicas are logical CPUs, apart from the host's."""
    try:
        strategy.split_cpu(1 + count)
    except UserError as error:
        raise CheckNotRun(error.message) from None
    devices = [f"CPU:{index + 1}" for index in range(count)]
    return Cluster(gpu_kernels.MirroredAsOnGpus(devices), f"{count} stand-ins for GPUs", "GPU")


def check_gpus(rehearsal: Rehearsal, gpu_count: int) -> str:
    """Trains and evaluates with the collectives of GPUs, and looks for what would leave them."""
    if not tf.test.is_built_with_cuda():
        raise CheckNotRun("It needs TensorFlow's table of GPU kernels, which x86 Linux has.")
    assembly = _assemble(rehearsal, stand_in_gpus(gpu_count))

    training = _placement_of_loop(lambda: assembly.trainer().train(tf.constant(1)))
    placements = {"training": training}
    if evaluator := assembly.evaluator():
        placements["evaluation"] = _placement_of_loop(lambda: next(evaluator.loops()))

    stages_by_fault: dict[str, list[str]] = {}
    for stage, placement in placements.items():
        for fault in dict.fromkeys(_describe_faults(placement, assembly)):
            stages_by_fault.setdefault(fault, []).append(stage)
    if stages_by_fault:
        faults = [
            f"In {' and '.join(stages)}, {fault}." for fault, stages in stages_by_fault.items()
        ]
        raise CheckFailed(
            f"{' '.join(faults[:_FAULTS_SHOWN])} A GPU waits while the host does that. Move it "
            "to `preprocess`, or use other ops or types: GPUs compute on floats and int64, and "
            "leave strings, int32 and bool to the host."
        )
    collectives = training.all_reduce_count // gpu_count
    exchange = f" All-reduces in each step: {collectives}." if collectives else ""
    return f"On {gpu_count} stand-ins for GPUs, no large tensor goes to the host.{exchange}"


def _assemble(rehearsal: Rehearsal, cluster: Cluster) -> Assembly:
    """Builds the job with a small batch, and refuses it if the real batch would not do."""
    real = with_virtual_batch_size(rehearsal.real_settings, None)
    replica_batch_size = min(real.replica_batch(cluster.replicas), _EXAMPLES_PER_GPU)
    global_batch_size = replica_batch_size * cluster.replicas
    assembly = rehearsal.build_copy(
        cluster,
        global_batch_size=global_batch_size,
        virtual_batch_size=math.gcd(real.virtual_batch_size or 0, global_batch_size),
        precision=real.precision,
        recompute=real.recompute,
        bitwise=real.bitwise,
        steps_per_loop=1,
    )
    planner = dataclasses.replace(assembly.microbatch_planner, settings=real)
    limit = real.microbatch_size if isinstance(real.microbatch_size, int) else None
    is_size_given = rehearsal.real_settings.virtual_batch_size is not None
    planner.choose(limit, is_size_given, is_resume=False)
    return assembly


def _placement_of_loop(run_loop: Callable[[], object]) -> Placement:
    with tf_tracing.recording_calls() as functions:
        run_loop()
    return Placement(next(each for each in functions if "_loop" in each.graph.name))


def _describe_faults(placement: Placement, assembly: Assembly) -> Iterator[str]:
    layer_names = {layer.name for layer in assembly.network.layers}
    for crossing in placement.crossings:
        is_users = op_origins.users_line(crossing.op) is not None
        if crossing.size >= _LARGE_SIZE or (is_users and not crossing.has_gpu_kernel):
            yield f"{op_origins.describe(crossing.op, layer_names)} {_describe_crossing(crossing)}"


def _describe_crossing(crossing: Crossing) -> str:
    tensor = f"{crossing.tensor.dtype.name} {list(crossing.tensor.shape or ())}"
    if crossing.has_gpu_kernel:
        return f"copies {tensor} to the host for {crossing.op.type}"
    return f"has {crossing.op.type} of {tensor}, which has no GPU kernel"
