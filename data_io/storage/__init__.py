"""Files on disks and in buckets: atomic writes, failures, ownership and the cache."""
