"""What `Settings.bitwise` needs of TensorFlow, besides the exact sums of `summation`."""

import contextlib
import os
from collections.abc import Generator

import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.parallel import core_count
from trainer.internals import tf_runtime, tf_tracing

# A CPU kernel cuts its sums up by the number of threads. Replicas can put further cores to use.
INTRA_OP_THREADS = 2
_THREADS_VARIABLE = "TF_NUM_INTRAOP_THREADS"


def fix_thread_count() -> None:
    """Sets the threads of CPU kernels for the rest of the process, unless that is too late."""
    if not tf_runtime.has_started():
        tf.config.threading.set_intra_op_parallelism_threads(INTRA_OP_THREADS)


def require_fixed_thread_count() -> None:
    """Raises UserError if TensorFlow has started with another number."""
    count = tf.config.threading.get_intra_op_parallelism_threads()
    count = count or int(os.environ.get(_THREADS_VARIABLE) or 0) or core_count()
    if count != INTRA_OP_THREADS:
        raise UserError(
            f"Settings.bitwise needs {INTRA_OP_THREADS} threads for each op, and TensorFlow has "
            f"already started with {count}. Start Python with "
            f"{_THREADS_VARIABLE}={INTRA_OP_THREADS}, or call `train` before any TensorFlow op."
        )


@contextlib.contextmanager
def deterministic(is_bitwise: bool) -> Generator[None, None, None]:
    """If `is_bitwise`, graphs that are traced and run within it add in a fixed order."""
    with contextlib.ExitStack() as stack:
        if is_bitwise:
            stack.enter_context(tf_tracing.adding_in_order())
            # These regroup sums and fuse ops, in ways that depend on the graph around them.
            stack.enter_context(
                tf_runtime.graph_optimizer_options(arithmetic_optimization=False, remapping=False)
            )
            if tf.config.get_visible_devices("GPU"):
                stack.enter_context(tf_runtime.op_determinism())
        yield
