"""A profiler trace of some steps, taken on every machine that runs them."""

import contextlib
import pathlib
import shlex
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import tensorflow as tf

from data_io.base.console import say
from data_io.base.errors import StorageError
from data_io.storage import files
from trainer.cluster.coordination import Cluster

_MIN_POD_TRACE_SECONDS = 2.0
_MAX_POD_TRACE_SECONDS = 10.0
# The ports of a Cloud TPU host.
_WORKER_PORT = ":8470"
_PROFILER_PORT = ":8466"


class Profiler:
    """Traces the steps from `first_step` to `last_step` into the run's TensorBoard folder."""

    def __init__(self, cluster: Cluster, model_dir: str, first_step: int, last_step: int) -> None:
        self._cluster = cluster
        self._folder = f"{model_dir}/tensorboard"
        self._first_step = first_step
        self._last_step = last_step
        self._is_tracing = False
        self._scratch = contextlib.ExitStack()
        self._local_folder = ""
        self._seconds_per_step = 0.0
        self._pod_trace: Future[None] | None = None

    @contextlib.contextmanager
    def around(self, first_step: int, last_step: int) -> Iterator[None]:
        """Put it around every device loop, with the steps that the loop runs."""
        if first_step == self._first_step:
            self._start()
        started_at = time.monotonic()
        with tf.profiler.experimental.Trace("train", step_num=last_step, _r=1):
            yield
        self._seconds_per_step = (time.monotonic() - started_at) / (last_step - first_step + 1)
        if self._is_tracing and last_step == self._last_step:
            self._stop()

    def _start(self) -> None:
        self._is_tracing = True
        if not self._cluster.remote_input:
            # TensorFlow cannot write to S3, so the trace is written here and then moved.
            self._local_folder = self._scratch.enter_context(files.scratch_folder())
            tf.profiler.experimental.start(self._local_folder)
            return
        # A pod's hosts can only be asked for a length of time, and they write the trace themselves.
        hosts = self._cluster.strategy.cluster_resolver.cluster_spec().job_tasks("worker")
        addresses = ",".join(host.replace(_WORKER_PORT, _PROFILER_PORT) for host in hosts)
        expected_seconds = self._seconds_per_step * (self._last_step - self._first_step + 1)
        seconds = min(max(expected_seconds, _MIN_POD_TRACE_SECONDS), _MAX_POD_TRACE_SECONDS)
        self._pod_trace = ThreadPoolExecutor(1).submit(
            tf.profiler.experimental.client.trace, addresses, self._folder, round(1000 * seconds)
        )

    def _publish(self) -> None:
        """The viewer joins the traces in one folder, and shows each file as a host."""
        session = f"plugins/profile/steps_{self._first_step}_to_{self._last_step}"
        for path in pathlib.Path(self._local_folder).rglob("*"):
            if path.is_file():
                name = path.name
                if path.parent.parent.name == "profile":
                    worker = self._cluster.role.replace(" ", "_")
                    name = f"{session}/{worker}_{name}" if worker else f"{session}/{name}"
                files.write_atomically(f"{self._folder}/{name}", path.read_bytes())

    def _stop(self) -> None:
        self._is_tracing = False
        try:
            if self._pod_trace:
                self._pod_trace.result()
                traced = f"a few seconds from step {self._first_step} on each host of the pod"
            else:
                with self._scratch:
                    tf.profiler.experimental.stop()
                    self._publish()
                traced = f"steps {self._first_step} to {self._last_step}"
        except (tf.errors.OpError, StorageError) as error:  # That is no reason to end the run.
            say(f"The profiler wrote no trace: {error.message.splitlines()[0]}")
            return
        say(f"Traced {traced}. View with: xprof {shlex.quote(self._folder)}")
