"""A log file loses nothing when a write fails."""

import resource
import signal

import pytest

from trainer import StorageError
from trainer.reporting.journal import Journal


def test_a_write_that_fails_halfway_is_made_good_by_the_next(tmp_path):
    journal = Journal(str(tmp_path / "log"), b"first\n")
    journal.write()
    journal.add(b"second\n")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9, limits[1]))
    try:
        with pytest.raises(StorageError):
            journal.write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (tmp_path / "log").read_bytes() == b"first\nsec"
    journal.add(b"third\n")
    journal.write()
    assert (tmp_path / "log").read_bytes() == b"first\nsecond\nthird\n"
