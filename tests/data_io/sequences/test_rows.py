"""Rows hold each token once, and the order of buckets is a rearrangement of the plain order."""

import itertools
import json

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from data_io import order as orders
from data_io.base.errors import UserError
from data_io.order import Bucketed, Mixture, Order
from data_io.sequences import planning, rows, storing
from data_io.sequences.options import Buckets, Packing, Tokenization
from tests import samples


def source_of(tmp_path, sequences, **others):
    lines = [{"x": each, **others} for each in sequences]
    path = samples.write(tmp_path / "data.jsonl", "\n".join(map(json.dumps, lines)))
    return samples.opened(path)["train"]


def numbered_sequences(lengths):
    ends = np.cumsum(lengths).tolist()
    return [list(range(end - n + 1, end + 1)) for n, end in zip(lengths, ends, strict=True)]


@given(st.lists(st.integers(1, 20), max_size=60))
@settings(derandomize=True)
def test_best_fit_places_each_once_and_leaves_no_two_rows_that_could_be_one(lengths):
    planned = planning.best_fit(lengths, 20)
    assert sorted(itertools.chain(*planned)) == list(range(len(lengths)))
    totals = sorted(sum(lengths[index] for index in row) for row in planned)
    assert all(total <= 20 for total in totals)
    assert len(totals) < 2 or totals[0] + totals[1] > 20


@given(st.lists(st.integers(2, 12), min_size=1, max_size=30), st.integers(1, 3))
@settings(derandomize=True)
def test_no_other_bucket_lengths_pad_less(lengths, count):
    def tokens(buckets):
        return sum(min(bucket for bucket in buckets if bucket >= length) for length in lengths)

    chosen = planning.choose_bucket_lengths(np.array(lengths), count)
    others = itertools.combinations_with_replacement(range(2, 13), count - 1)
    assert len(chosen) <= count
    assert tokens(chosen) == min(tokens([*other, max(lengths)]) for other in others)


def test_packed_rows_hold_each_token_once_with_its_segment_and_position(tmp_path):
    packed = rows.open_rows(source_of(tmp_path, numbered_sequences([3, 11, 2, 4])), Packing(6))
    assert [{name: each.tolist() for name, each in row.items()} for row in packed.examples()] == [
        {"x": [4, 5, 6, 7, 8, 9], "segment_ids": [1] * 6, "positions": [0, 1, 2, 3, 4, 5]},
        {"x": [10, 11, 12, 13, 14, 0], "segment_ids": [1] * 5 + [0], "positions": [*range(5), 0]},
        {
            "x": [17, 18, 19, 20, 15, 16],
            "segment_ids": [1, 1, 1, 1, 2, 2],
            "positions": [0, 1, 2, 3, 0, 1],
        },
        {
            "x": [1, 2, 3, 0, 0, 0],
            "segment_ids": [1, 1, 1, 0, 0, 0],
            "positions": [0, 1, 2, 0, 0, 0],
        },
    ]
    assert packed.lengths.tolist() == [6, 5, 6, 3]
    assert packed.names([2]) == [f"{tmp_path}/data.jsonl, line 4 + {tmp_path}/data.jsonl, line 3"]


def test_the_rows_do_not_depend_on_how_the_work_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(storing, "_EXAMPLES_PACKED_TOGETHER", 16)
    source = source_of(tmp_path, numbered_sequences(np.arange(100) % 13 + 1))
    in_one_part = rows.open_rows(source, Packing(10))
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "other cache"))
    monkeypatch.setattr(rows, "_SHARD_BYTES", (50, 100))
    in_parts = rows.open_rows(source, Packing(10))
    assert len(in_parts.below.shards) > 3
    first, second = ([x["x"].tolist() for x in each.examples()] for each in (in_one_part, in_parts))
    assert first == second
    assert sorted(filter(None, itertools.chain(*first))) == list(range(1, 683))


def test_examples_are_tokenized_once_unless_the_tokenizer_changes(tmp_path):
    source = source_of(tmp_path, ["ab", "c"] * 50)
    counts = []

    def first_row(offset, identity="a vocabulary"):
        def tokenize(examples):
            counts.append(len(examples["x"]))
            return {"ids": tf.strings.unicode_decode(examples["x"], "UTF-8") + offset}

        counts.clear()
        buckets = Buckets(2, Tokenization(["ids"], tokenize, identity))
        (row,) = rows.open_rows(source, buckets).examples([0])
        return row["x"], row["ids"].tolist(), sum(counts) >= 100

    assert first_row(0) == (b"ab", [97, 98], True)
    assert first_row(0) == (b"ab", [97, 98], False)
    assert first_row(0, "another") == (b"ab", [97, 98], True)
    assert first_row(1) == (b"ab", [98, 99], True)


@pytest.mark.parametrize(
    ("row_format", "others", "message"),
    [
        (Buckets(2), {}, "line 2 has 3 tokens"),
        (Packing(4), {"y": [1]}, r"line 2: its sequences differ in length \('x' 3, 'y' 1\)"),
        (Packing(4), {"label": 1}, "'label' has no value for each token"),
    ],
)
def test_what_would_be_lost_is_refused(tmp_path, row_format, others, message):
    with pytest.raises(UserError, match=message):
        rows.open_rows(source_of(tmp_path, [[1], [2, 3, 4]], **others), row_format)


@pytest.mark.parametrize("size", [3, 50, 1001])
@pytest.mark.parametrize("is_mixture", [False, True])
def test_buckets_only_rearrange_each_epoch_and_each_batch_fits_its_bucket(size, is_mixture):
    buckets = np.arange(size) % 3
    base = Order(size, 1)
    if is_mixture:
        base = Mixture.from_weights(1, buckets, buckets + 1.0)
    order = Bucketed(size, 1, base=base, batch_size=4, bucket_lengths=(2, 4, 9), buckets=buckets)
    for epochs in (1, 2, 3):
        positions = tf.range(4 * -(-epochs * size // 4), dtype=tf.int64)
        indexes = order.indexes(positions).numpy()
        assert sorted(indexes) == sorted(base.indexes(positions).numpy())
    by_batch = buckets[indexes].reshape(-1, 4)
    np.testing.assert_array_equal(by_batch.max(1), order.buckets_of_batches(positions[1::4]))
    assert (np.ptp(by_batch, axis=1) > 0).sum() <= 3 * 2 * (1 + size // 400)
    np.testing.assert_array_equal(order.indexes(positions[5::3]), indexes[5::3])
    assert orders.from_json(json.loads(json.dumps(orders.to_json(order)))) == order


def test_the_order_of_buckets_is_the_one_that_runs_have_stored():
    buckets = np.arange(10) % 2
    order = Bucketed(10, 3, base=Order(10, 3), batch_size=2, bucket_lengths=(2, 4), buckets=buckets)
    stored = [7, 3, 6, 9, 8, 2, 0, 4, 5, 1, 9, 1, 2, 7, 4, 6, 5, 3, 0, 8]
    assert order.indexes(tf.range(20, dtype=tf.int64)).numpy().tolist() == stored
