"""How many examples of a source to read or hold at once, worked out from their size in bytes."""

from typing import Any

from data_io.base.optional import with_defaults
from data_io.sources.options import InputOptions

_MAX_EXAMPLES_AT_ONCE = 8192
_REQUEST_BYTES = 16 << 20
_BLOCKS_PER_REQUEST = 4
_DEFAULT_OPTIONS = InputOptions()


class ReadSizes:
    """An optional protocol, for storage on which the size of a read matters.

    A source overrides these by name, as it does those of `protocols`.
    """

    def block_bytes(self, options: InputOptions) -> int:
        """Returns the least that the storage fetches in order to read any one example."""
        return 0

    def fits_in(self: Any, size_in_bytes: int) -> bool:
        """Returns whether caching this source would take no more than `size_in_bytes`."""
        return len(self) * self.example_bytes <= size_in_bytes

    def examples_a_request(
        self: Any, options: InputOptions = _DEFAULT_OPTIONS, size: int = _REQUEST_BYTES
    ) -> int:
        """Returns how many examples to ask `read` for at once.

        That is about `size` bytes of them. Where the storage fetches whole blocks, it is at least
        a few blocks, so that the unused end of the last one matters little.
        """
        least_bytes = _BLOCKS_PER_REQUEST * block_bytes(self, options)
        least_examples = int(least_bytes // max(1.0, self.example_bytes))
        return max(examples_in(self, size), least_examples)


def examples_in(source: Any, size_in_bytes: int) -> int:
    """Returns how many examples to handle at once, to spread fixed costs in bounded memory."""
    fitting = int(size_in_bytes // max(1.0, source.example_bytes))
    return max(1, min(_MAX_EXAMPLES_AT_ONCE, fitting))


def block_bytes(source: object, options: InputOptions) -> int:
    """Returns the least that the source's storage fetches in order to read any one example."""
    return with_defaults(source, ReadSizes).block_bytes(options)


def fits_in(source: object, size_in_bytes: int) -> bool:
    """Returns whether caching the source would take no more than `size_in_bytes`."""
    return with_defaults(source, ReadSizes).fits_in(size_in_bytes)


def examples_per_request(
    source: object, options: InputOptions, size_in_bytes: int = _REQUEST_BYTES
) -> int:
    """Returns how many examples to ask the source's `read` for at once."""
    return with_defaults(source, ReadSizes).examples_a_request(options, size_in_bytes)
