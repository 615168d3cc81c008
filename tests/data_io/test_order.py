"""The training order is a well-mixed permutation that never changes."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from data_io.order import Mixture, Order, example_seeds


def stream(order, start, count):
    return order.indexes(tf.range(start, start + count, dtype=tf.int64)).numpy()


@pytest.mark.parametrize("size", [1, 2, 7, 65_537, 2**18 + 1])
@pytest.mark.parametrize("record_bytes", [10, 100_000])
def test_each_epoch_holds_each_example_once(size, record_bytes):
    order = Order.for_records(size, 3, record_bytes)
    for epoch in (0, 1, 10**6):
        assert np.array_equal(np.sort(stream(order, epoch * size, size)), np.arange(size))


@settings(max_examples=60)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 300), st.integers(0, 2**32 - 1))
def test_any_layout_is_a_permutation(lanes, run_length, extra, seed):
    order = Order(lanes * run_length + extra, seed, lanes, run_length)
    assert sorted(stream(order, 5 * order.size, order.size)) == list(range(order.size))


def test_seeds_and_epochs_give_unrelated_orders():
    orders = [stream(Order(1000, seed), epoch * 1000, 1000) for seed in (0, 1) for epoch in (0, 1)]
    for nth, first in enumerate(orders):
        assert all((first == other).mean() < 0.02 for other in orders[:nth])


def test_a_small_set_takes_every_place_about_equally_often():
    epochs = stream(Order(7, 0), 0, 7 * 7000).reshape(-1, 7)
    counts = np.stack([np.bincount(place) for place in epochs.T])
    assert np.abs(counts - 1000).max() < 130


@pytest.mark.parametrize(("batch", "least"), [(32, 0.98), (256, 0.98), (1024, 0.8)])
@pytest.mark.parametrize("record_bytes", [3_000, 110_000])
def test_files_sorted_by_class_give_well_mixed_batches(batch, least, record_bytes):
    size, classes = 200_000, 1000
    order = Order.for_records(size, 0, record_bytes)
    assert order.run_length > 1
    labels = stream(order, 0, size // batch * batch).reshape(-1, batch) // (size // classes)
    distinct = np.array([len(set(row)) for row in labels])
    by_chance = classes * (1 - (1 - 1 / classes) ** batch)
    assert distinct.mean() > least * by_chance
    assert distinct.min() > 0.75 * by_chance


def test_the_order_of_version_1_never_changes():
    assert stream(Order(10, 0), 0, 10).tolist() == [0, 3, 4, 7, 6, 9, 8, 2, 1, 5]
    assert stream(Order(10, 0), 10, 10).tolist() == [8, 2, 0, 3, 7, 4, 1, 5, 9, 6]
    in_runs = stream(Order.for_records(1_281_167, 7, 110_000), 10**10, 6)
    assert in_runs.tolist() == [546802, 108210, 516414, 591528, 981622, 116911]
    with_remainder = stream(Order(100, 1, 4, 3), 90, 12)
    assert with_remainder.tolist() == [83, 98, 49, 34, 84, 99, 75, 25, 0, 50, 88, 47]
    seeds = example_seeds(7, tf.constant([0, 10**10], tf.int64))
    assert seeds.numpy().tolist() == [[1989156545, 466496745], [773774632, 785203217]]


@given(st.integers(0, 99), st.lists(st.integers(1, 70), min_size=2, max_size=5))
@settings(max_examples=8)
def test_a_mixture_gives_each_group_its_share_and_each_member_its_turn(seed, sizes):
    groups = np.random.default_rng(seed).permutation(np.repeat(range(len(sizes)), sizes))
    order = Mixture.from_weights(seed, groups, 1 / np.array(sizes)[groups])
    drawn = stream(order, 0, 2 * sum(order.quotas))
    assert np.bincount(groups[drawn]).tolist() == [2 * round(1000 / len(sizes))] * len(sizes)
    turns = np.bincount(drawn, minlength=len(groups))
    assert all(np.ptp(turns[groups == nth]) <= 1 for nth in range(len(sizes)))
    assert stream(order, 990, 20).tolist() == drawn[990:1010].tolist()


def test_the_order_of_a_mixture_never_changes():
    order = Mixture.from_weights(0, np.array([0, 0, 0, 0, 1, 0, 1]), [1, 1, 1, 1, 5, 1, 5])
    assert stream(order, 0, 12).tolist() == [6, 1, 3, 4, 5, 5, 3, 4, 4, 6, 6, 6]
