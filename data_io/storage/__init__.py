"""Files on disks and in buckets: atomic writes, locks, failures, ownership and the cache."""

from data_io.storage import files  # noqa: F401  # It must load first while it ends in aliases.
