"""Each worker's step time and peak memory, for the chief to log."""

import resource

import tensorflow as tf

from trainer.cluster import workers
from trainer.cluster.coordination import Cluster
from trainer.engine.run_log import LoopSeconds, WorkerUsage
from trainer.engine.step_table import LoopSummary


def gather(
    cluster: Cluster, summary: LoopSummary, step_count: int, seconds: LoopSeconds
) -> dict[str, WorkerUsage]:
    """Returns every worker's usage in one loop, by its role. All workers must call this."""
    # All workers end a step together, so a slow one shows in how little it waits for the others.
    waited_seconds = summary.steps.all_reduce_seconds[-step_count:].sum()
    own_seconds = seconds.total - seconds.before_first_step - waited_seconds
    usage = WorkerUsage(
        step_seconds=max(0.0, float(own_seconds)) / step_count,
        input_wait=min(1.0, seconds.input_wait / seconds.total),
        peak_memory_bytes=_peak_memory_bytes(cluster),
    )
    by_worker = workers.from_all(cluster, [cluster.role, usage])
    return {role: WorkerUsage(*values) for role, values in by_worker}


def _peak_memory_bytes(cluster: Cluster) -> int | None:
    """That of this worker's fullest device. TensorFlow cannot tell it for those of a pod."""
    if cluster.device == "CPU":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    try:
        return max(tf.config.experimental.get_memory_info(each)["peak"] for each in cluster.devices)
    except (ValueError, tf.errors.OpError):
        return None
