"""A profiler trace of some steps, taken on the machines that run them."""

import contextlib
import shlex
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import tensorflow as tf

from data_io.base.console import say
from trainer.cluster.strategy import Cluster

_POD_SECONDS = (2.0, 10.0)  # The shortest and the longest trace of a pod.
_WORKER_PORT, _PROFILER_PORT = ":8470", ":8466"  # A Cloud TPU host's.


class Profiler:
    def __init__(self, cluster: Cluster, model_dir: str, first: int, last: int) -> None:
        self._cluster, self._folder = cluster, f"{model_dir}/tensorboard"
        self._first, self._last = first, last
        self._is_on = False
        self._seconds_a_step = 0.0
        self._pod_trace: Future[None] | None = None

    @contextlib.contextmanager
    def around(self, first: int, last: int) -> Iterator[None]:
        """Around the loop that runs these steps."""
        if self._cluster.is_chief and first == self._first:
            self._start()
        started = time.monotonic()
        with tf.profiler.experimental.Trace("train", step_num=last, _r=1):
            yield
        self._seconds_a_step = (time.monotonic() - started) / (last - first + 1)
        if self._is_on and last == self._last:
            self._stop()

    def _start(self) -> None:
        self._is_on = True
        if not self._cluster.remote_input:
            tf.profiler.experimental.start(self._folder)
            return
        # Other machines can only be asked for a length of time, and they write the trace.
        hosts = self._cluster.strategy.cluster_resolver.cluster_spec().job_tasks("worker")
        addresses = ",".join(host.replace(_WORKER_PORT, _PROFILER_PORT) for host in hosts)
        expected = self._seconds_a_step * (self._last - self._first + 1)
        seconds = min(max(expected, _POD_SECONDS[0]), _POD_SECONDS[1])
        self._pod_trace = ThreadPoolExecutor(1).submit(
            tf.profiler.experimental.client.trace, addresses, self._folder, round(1000 * seconds)
        )

    def _stop(self) -> None:
        self._is_on = False
        try:
            self._pod_trace.result() if self._pod_trace else tf.profiler.experimental.stop()
        except tf.errors.OpError as error:  # No reason to end the run.
            say(f"The profiler wrote no trace: {error.message.splitlines()[0]}")
            return
        steps = f"a few seconds from step {self._first} on each host of the pod"
        if not self._pod_trace:
            steps = f"steps {self._first} to {self._last}"
        say(f"Traced {steps}. View with: xprof {shlex.quote(self._folder)}")
