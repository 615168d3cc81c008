"""Files on disks and in buckets: atomic writes, locks, failures, ownership and the cache."""
