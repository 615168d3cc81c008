"""What a remote file system tells of a path."""

from typing import NamedTuple


class FileStatus(NamedTuple):
    length: int
    changed_ns: int  # The time of writing. It differs whenever the content does.
    is_directory: bool
