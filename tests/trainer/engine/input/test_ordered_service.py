"""Chunks come out in order, however the service delivers them."""

import hypothesis
import tensorflow as tf
from hypothesis import strategies as st

from data_io.pipeline import Batch
from trainer.engine.input.ordered_service import in_order


def chunk(number, is_local):
    return Batch(
        {"is_local": tf.constant([is_local])}, (), number[None], tf.zeros([1, 2], tf.int32)
    )


def delivered(arrivals, capacity):
    """The numbers that come out, and those of them that the trainer had to make."""
    numbers = tf.data.Dataset.from_tensor_slices(tf.constant(arrivals, tf.int64))
    arriving = numbers.map(lambda number: (number, chunk(number, False)))
    chunks = list(in_order(arriving, lambda number: chunk(number, True), capacity))
    made = [int(each.tags[0]) for each in chunks if each.features["is_local"][0]]
    return [int(each.tags[0]) for each in chunks], made


def test_only_a_chunk_that_is_missing_when_the_buffer_is_full_is_made_again():
    assert delivered([2, 1, 0, 5, 4, 3], capacity=3) == ([0, 1, 2, 3, 4, 5], [])
    assert delivered([0, 3, 4, 2, 1, 5], capacity=3) == ([0, 1, 2, 3, 4, 5], [1])


@hypothesis.settings(max_examples=15)
@hypothesis.given(st.lists(st.integers(0, 12), max_size=20))
def test_each_chunk_comes_once_whatever_is_late_lost_or_repeated(arrivals):
    numbers, _ = delivered([*arrivals, *range(13, 17)], capacity=4)
    assert numbers == list(range(17))
