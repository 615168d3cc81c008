"""Choosing the largest microbatch that fits, and the advice when none does."""

import re

import pytest
import tensorflow as tf

from tests import samples
from trainer.engine.runners import Trainer
from trainer.jobs.setup import memory
from trainer.settings import divisors


@pytest.mark.parametrize("limit", [1, 3, 10, 47, 500])
@pytest.mark.parametrize("refuses", [True, False], ids=["device refuses", "budget"])
def test_the_search_finds_the_largest_divisor_that_fits(limit, refuses):
    tried = []

    def measure(size):
        tried.append(size)
        return None if refuses and size > limit else 500 + 100 * size

    peaks = memory.largest_that_fits(divisors(96), measure, None if refuses else 500 + 100 * limit)
    assert max(peaks) == max(size for size in divisors(96) if size <= limit)
    assert refuses or max(tried) <= max(4, 1.3 * limit)  # A CPU would not survive a wild try.


@pytest.mark.long
def test_auto_stays_in_its_budget_and_trains_as_that_size_would(shapes, tmp_path, lockstep):
    def run(name, **bindings):
        large = {
            "IMAGE_SIZE": 192,
            "GLOBAL_BATCH_SIZE": 32,
            "TRAIN_STEPS": 2,
            "small_net.norm": "batch",
        }
        return lockstep(
            "train",
            **samples.tiny_run("classify_small.gin", shapes, tmp_path / name, **large, **bindings),
        ).err

    # In a new process, eight examples take 13 MB and sixteen 27 MB. After other tests, the
    # allocator reports more for the same step.
    printed = run("auto", MICROBATCH_SIZE="auto", **{"Settings.memory_budget": 26_000_000})
    size, peak = map(int, re.search(r"chose (\d+), which peaks at (\d+) MB", printed).groups())
    assert 1 < size < 32
    assert peak <= 26
    assert printed.count("go through BatchNorm together") == 1
    run("fixed", MICROBATCH_SIZE=size)
    samples.assert_same_bits(tmp_path / "auto", tmp_path / "fixed")


@pytest.mark.long
def test_running_out_of_memory_gives_advice(arrays, tmp_path, lockstep, monkeypatch):
    monkeypatch.setattr(Trainer, "train", lambda *_: tf.ones([1 << 23, 1 << 23]))
    message = lockstep("train", status=2, **samples.tiny_run("arrays.gin", arrays, tmp_path)).err
    assert "Out of memory with microbatches of 8. Set MICROBATCH_SIZE = 'auto'" in message
