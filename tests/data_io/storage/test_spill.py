"""Arrays that are worked through in blocks give what NumPy gives at once."""

import io
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_io.splitting import choosing
from data_io.storage import spill

NUMBERS = st.lists(st.integers(0, 30), max_size=60).map(lambda x: np.array(x, np.uint64))


def small_blocks():
    return mock.patch.object(spill, "BLOCK_SIZE", 7)


@given(NUMBERS, NUMBERS)
def test_distinct_values_are_numpys(first, second):
    with small_blocks():
        np.testing.assert_array_equal(spill.distinct(first, second), np.union1d(first, second))


@given(NUMBERS.filter(len), st.floats(0.05, 0.6))
def test_the_holdout_does_not_depend_on_the_blocks(digests, fraction):
    at_once = choosing.choose_by_content(digests, fraction, None)
    with small_blocks():
        np.testing.assert_array_equal(choosing.choose_by_content(digests, fraction, None), at_once)


@pytest.mark.parametrize("values", [np.arange(40).reshape(5, 8).T, np.array("text"), np.zeros(0)])
def test_what_numpy_saved_is_loaded_and_refused_if_cut_short(values):
    np.save(file := io.BytesIO(), values)
    with small_blocks():
        np.testing.assert_array_equal(spill.load(io.BytesIO(file.getvalue())), values)
        with pytest.raises(ValueError, match=r"buffer|EOF"):
            spill.load(io.BytesIO(file.getvalue()[:-3]))


def test_a_large_array_lies_in_a_file():
    assert isinstance(spill.zeros(spill.BLOCK_SIZE + 1, np.uint64).base, np.memmap)
