"""`Cluster`: the devices and workers that a job runs on, and how those workers keep in step."""

import contextlib
import dataclasses
import functools
import io
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from data_io.base.errors import RunFailed
from data_io.storage.failures import naming_failed_files
from trainer.cluster import failures, watchdog
from trainer.internals import tf_runtime

WORD_BYTES = 8  # Workers exchange int64 words.
_EXCHANGE_WORDS = 512
_BROADCAST_WORDS = 1 << 18
_COORDINATOR_DEVICE = "/job:localhost/replica:0/task:0"


@dataclasses.dataclass
class Cluster:
    """A distribution strategy, and this process's place in it. Get one from `strategy.connect`.

    Attributes:
        strategy: TensorFlow's strategy.
        description: The hardware in words, which are the same on every worker.
        device: "CPU", "GPU" or "TPU".
        workers: The number of processes that run this program.
        is_chief: Whether this is the worker that writes the run's files.
        remote_input: Whether datasets run on other machines than this one, as on a TPU pod.
        role: This worker's name, such as "worker 1", if there are several.
    """

    strategy: tf.distribute.Strategy
    description: str
    device: str = "CPU"
    workers: int = 1
    is_chief: bool = True
    remote_input: bool = False
    role: str = ""
    _peers_know_of_failure: bool = False
    _jobs_done: int = 0

    @property
    def replicas(self) -> int:
        """The number of replicas on all workers together."""
        return int(self.strategy.num_replicas_in_sync)

    @property
    def devices(self) -> Sequence[str]:
        """The devices of this worker's replicas. The default strategy leaves that to TensorFlow."""
        is_default = self.replicas == 1 and self.device == "CPU"
        return [""] if is_default else self.strategy.extended.worker_devices

    @property
    def hosts(self) -> int:
        """The number of machines or processes that each run an input pipeline."""
        if not self.remote_input:
            return self.workers
        devices = map(tf.DeviceSpec.from_string, self.strategy.extended.worker_devices)
        return len({device.task for device in devices})

    @functools.cached_property
    def index(self) -> int:
        """This worker's number. The chief's is 0."""
        if self.workers == 1:
            return 0
        replica_ids = self.strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        first_local_id = self.strategy.experimental_local_results(replica_ids)[0]
        return int(first_local_id) * self.workers // self.replicas

    def exchange(
        self,
        values: Sequence[int] | np.ndarray,
        width: int = _EXCHANGE_WORDS,
        has_deadline: bool = True,
    ) -> np.ndarray:
        """Shares whole numbers among the workers, all of which wait here for one another.

        Args:
            values: This worker's numbers. Every worker must pass as many.
            width: The numbers travel in pieces of this length. One shape means one collective key,
                which still matches after the workers have traced different models.
            has_deadline: False if a worker may rightly take hours to arrive.

        Returns:
            An array with a row for each worker, the chief's first.
        """
        if self.workers == 1:
            return np.array([values])
        padded = np.pad(np.asarray(values, np.int64), (0, -len(values) % width))
        with watchdog.watching(lambda: watchdog.Waiting(watchdog.PEERS), has_deadline):
            gathered_pieces = [
                self._gather_rows(tf.constant(piece[None])).numpy()
                for piece in padded.reshape(-1, width)
            ]
        row_of_each_replica = np.hstack(gathered_pieces)[:, : len(values)]
        replicas_per_worker = self.replicas // self.workers
        return row_of_each_replica[::replicas_per_worker]

    def barrier(self) -> None:
        """Waits for all workers, one of which may rightly take hours. A death is still noticed."""
        self.exchange([0], has_deadline=False)

    def broadcast(self, content: bytes, sender: int = 0) -> bytes:
        """Returns one worker's `content` on all. All must pass the same number of bytes."""
        padding = bytes(-len(content) % WORD_BYTES)
        words = np.frombuffer(content + padding, np.int64)
        pieces = []
        for start in range(0, len(words), _BROADCAST_WORDS):
            rows = self.exchange(words[start : start + _BROADCAST_WORDS], _BROADCAST_WORDS)
            pieces.append(rows[sender].tobytes())
        return b"".join(pieces)[: len(content)]

    def send_to_chief(self, messages: Iterable[bytes]) -> Iterator[bytes]:
        """Yields on the chief the other workers' messages, in order. All must run it to its end."""
        for sender in range(1, self.workers):
            bundles = _bundles(messages) if sender == self.index else iter(())
            while True:
                bundle = next(bundles, b"")
                size = self.exchange([len(bundle)])[sender, 0]
                if not size:
                    break
                received = self.broadcast(bundle.ljust(size), sender)  # The others pass padding.
                if self.is_chief:
                    yield from _messages_in(received)

    def wait_before_exit(self) -> None:
        """Call it after a job's last collective. An exit could lose what is still being sent."""
        if self.workers > 1:
            self._jobs_done += 1
            with contextlib.suppress(tf.errors.OpError):  # The chief has passed it, and exited.
                tf_runtime.wait_at_barrier(f"all_are_done_{self._jobs_done}", seconds=60)

    @contextlib.contextmanager
    def chief_first(self) -> Iterator[None]:
        """Lets the others start a block, which may take hours, when the chief has finished it."""
        if not self.is_chief:
            self.barrier()
        yield
        if self.is_chief:
            self.barrier()

    def on_this_machine(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context whose ops run in this process, except within `placement.on_devices`.

        On a pod they could otherwise run on its first host, which cannot see this machine's files,
        and return before they had finished.
        """
        return tf.device(_COORDINATOR_DEVICE if self.remote_input else "")

    @contextlib.contextmanager
    def coordinating(self) -> Iterator[None]:
        """Wraps a whole job, to keep its ops on this machine and to share its failures.

        With several workers, this turns off TensorFlow's broadcast of variables' initial values.
        The job must make them equal itself.
        """
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.on_this_machine())
            stack.enter_context(self.watching_peers())
            stack.enter_context(naming_failed_files())
            if self.device != "TPU":
                stack.enter_context(tf_runtime.without_mlir_graph_optimizer())
            if self.workers > 1:
                stack.enter_context(tf_runtime.without_broadcast_of_initial_values(self.strategy))
            yield

    @contextlib.contextmanager
    def watching_peers(self) -> Iterator[None]:
        """Makes a failure in the block end the other workers too, and explains one of theirs."""
        try:
            yield
        except Exception as error:
            if nccl_failure := failures.explain_nccl_failure(error):
                self._report_to_peers(nccl_failure)
                raise nccl_failure from error
            if cause := self._failure_elsewhere(error):
                self._peers_know_of_failure = True
                raise cause from error
            self._report_to_peers(error)
            raise

    def _report_to_peers(self, error: Exception) -> None:
        if self.workers > 1 and not self._peers_know_of_failure:
            self._peers_know_of_failure = True
            failures.report_to_peers(self.role, error)

    def _failure_elsewhere(self, error: Exception) -> Exception | None:
        """Returns what to raise in place of `error`, if another worker or host caused it."""
        if not isinstance(error, tf.errors.OpError):
            return None
        if self.workers > 1:
            return failures.explain_peer_failure(error)
        if self.remote_input and isinstance(error, failures.LOST_CONNECTION_ERRORS):
            return RunFailed(
                "A host of the pod was lost or preempted. Bring the pod back, and run the same "
                f"command, to carry on from the last checkpoint. ({type(error).__name__})"
            )
        return None

    @functools.cached_property
    def _gather_rows(self) -> tf.types.experimental.GenericFunction:
        strategy = self.strategy
        return tf.function(lambda row: strategy.gather(strategy.run(tf.identity, (row,)), axis=0))


def _bundles(messages: Iterable[bytes]) -> Iterator[bytes]:
    """Joins messages, each after its length, since a small broadcast costs what a full one does."""
    bundle = bytearray()
    for message in messages:
        bundle += len(message).to_bytes(WORD_BYTES, "little") + message
        if len(bundle) >= _BROADCAST_WORDS * WORD_BYTES // 2:
            yield bytes(bundle)
            bundle.clear()
    yield bytes(bundle)


def _messages_in(bundle: bytes) -> Iterator[bytes]:
    stream = io.BytesIO(bundle)
    while header := stream.read(WORD_BYTES):
        yield stream.read(int.from_bytes(header, "little"))
