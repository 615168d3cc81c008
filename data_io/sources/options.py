"""The options that set the speed and the memory use of the input pipeline."""

import dataclasses

from data_io.base.typed import ByteCount, NonNegativeInt, check_fields
from data_io.order import FULL_SHUFFLE_BYTES


@dataclasses.dataclass(frozen=True)
class InputOptions:
    """How fast and in how much memory input runs. None of it changes the examples or their order.

    Attributes:
        read_parallelism: How many storage requests are in flight at once.
        map_parallelism: How many examples are in `preprocess` at once. None suits the host.
        cache_bytes: Training records stay in memory if they total no more than this.
        prefetch_bytes: The memory for finished batches that wait for the device.
        service: The address of a tf.data service, as grpc://HOST:PORT.
        block_bytes: The least that the storage fetches for one read. None finds that out.
    """

    read_parallelism: int = 64
    map_parallelism: int | None = None
    cache_bytes: ByteCount = FULL_SHUFFLE_BYTES
    prefetch_bytes: ByteCount = 64 << 20
    service: str | None = None
    block_bytes: NonNegativeInt | None = None

    def __post_init__(self) -> None:
        check_fields(self)
