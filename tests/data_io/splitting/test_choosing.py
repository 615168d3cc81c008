"""Which examples are held out for validation, and that the choice is stable."""

import shutil

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from data_io.sources import digests, subsets
from data_io.sources.arrays.source import ArraySource
from data_io.splitting import choosing
from tests import samples
from tests.samples import labels_by_name, opened, write, write_images

EXAMPLES = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 2)), min_size=1, max_size=80)


def held_out(examples, fraction):
    """Of (content, class) pairs."""
    found = np.array([digests.digest_bytes(repr(one).encode()) for one in examples], np.uint64)
    labels = np.array([label for _, label in examples])
    return [examples[index] for index in choosing.choose_by_content(found, fraction, labels)]


@given(EXAMPLES, st.floats(0.01, 0.9), st.randoms())
def test_equal_examples_stay_together_in_any_order_and_classes_on_both_sides(
    examples, fraction, rng
):
    held = held_out(examples, fraction)
    assert sorted(held) == sorted(one for one in examples if one in held)
    assert sorted(held) == sorted(held_out(rng.sample(examples, len(examples)), fraction))
    for label in range(3):
        different = {one for one in examples if one[1] == label}
        assert len(different) < 2 or set() < different & set(held) < different


@given(EXAMPLES.map(lambda examples: sorted(set(examples))), st.floats(0.01, 0.9))
def test_an_added_example_moves_at_most_one_other(examples, fraction):
    before, after = (set(held_out(examples + more, fraction)) for more in ([], [(99, 0)]))
    assert len((before ^ after) - {(99, 0)}) <= 1


def test_a_flood_of_equal_examples_is_never_the_holdout():
    for blank in range(100, 140):
        held = held_out([(blank, 0)] * 300 + [(n, 0) for n in range(100)], 0.1)
        assert (len(held), (blank, 0) in held) == (40, False)


def test_packing_again_with_more_images_keeps_the_holdout(tmp_path, lockstep):
    data = write_images(tmp_path / "data", *(f"{n % 2}/{n}.jpg" for n in range(200)))
    lockstep("pack", input=data, output=tmp_path / "first")
    first = labels_by_name(opened(tmp_path / "first")["validation"]).keys()
    write(data / "0/new.jpg", samples.encode(samples.picture(999)))
    lockstep("pack", input=data, output=tmp_path / "second")
    second = labels_by_name(opened(tmp_path / "second")["validation"]).keys()
    assert (len(first), len(first - second) <= 1) == (20, True)

    for label in "01":
        shutil.copytree(data / label, data / label / "again")
    lockstep("pack", input=data, output=tmp_path / "twice")
    twice = labels_by_name(opened(tmp_path / "twice")["validation"]).keys()
    assert twice == {name.replace("/", middle) for name in second for middle in ("/", "/again/")}


def test_a_rows_digest_never_changes():
    """Stored runs hold these."""
    rows = {"x": np.float32([[1, 2], [1, 2], [2, 1]]), "y": np.int64([7, 7, 7])}
    assert ArraySource.from_memory(rows).digests().tolist() == [5877334881646239707] * 2 + [
        9495960772543318089
    ]
    assert digests.digest_bytes(b"abc") == 0xEACF018FBF1678BA  # SHA-256's own first example.


def test_holding_out_by_position_parts_the_examples_and_keeps_the_classes_in_proportion():
    held_out = choosing.choose_by_position(1003, 0.1, None)
    train, validation = subsets.split(ArraySource.from_memory({"n": np.arange(1003)}), held_out)
    parts = [[int(e["n"]) for e in part.examples()] for part in (train, validation)]
    assert len(parts[1]) == 100
    assert sorted(parts[0] + parts[1]) == list(range(1003))
    labels = np.repeat([0, 1, 2, 3], [500, 50, 2, 1])
    held_out = choosing.choose_by_position(553, 0.1, labels)
    assert np.bincount(labels[held_out], minlength=4).tolist() == [50, 5, 1, 0]
