"""NumPy arrays of any dtype and layout, in memory and in files."""

import numpy as np
import pytest

from data_io.base.errors import UserError
from data_io.sources import statistics
from data_io.sources.arrays.source import ArraySource
from tests.samples import opened, save_arrays

VALUES = np.arange(60).reshape(10, 2, 3)


def read_all(source, name="x"):
    return np.stack([example[name] for example in source.examples()])


@pytest.mark.parametrize("dtype", ["?", "i1", ">i2", "<u4", ">u8", "f2", ">f4", "f8", "g"])
@pytest.mark.parametrize("layout", ["C", "F"])
def test_any_dtype_and_layout_reads_back_packed_or_not(tmp_path, lockstep, dtype, layout):
    values = VALUES.astype(dtype, order=layout)
    save_arrays(tmp_path / "a", {"x": values})
    lockstep("pack", input=tmp_path / "a", output=tmp_path / "p", holdout=0)
    for folder in ("a", "p"):
        assert np.array_equal(read_all(opened(tmp_path / folder)["train"]), values)


def test_complex_numbers_gain_an_axis():
    source = ArraySource.from_memory({"x": np.array([1 + 2j, 3 - 4j], ">c16")})
    assert read_all(source).tolist() == [[1, 2], [3, -4]]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_is_mapped_and_its_names_give_the_splits(tmp_path, save):
    save(tmp_path / "all.npz", x_train=VALUES, x_test=VALUES[:3])
    splits = opened(tmp_path / "all.npz")
    assert np.array_equal(read_all(splits["test"]), VALUES[:3])
    assert isinstance(splits["train"].columns["x"].parts[0].values, np.memmap)


@pytest.mark.parametrize("pattern", ["x/{}", "x-{:03d}", "x.part{}", "x-{:05d}-of-00011"])
def test_parts_are_joined_in_numeric_order(tmp_path, pattern):
    (tmp_path / "x").mkdir()
    parts = np.array_split(np.arange(30), 11)
    save_arrays(tmp_path, {pattern.format(n): part for n, part in enumerate(parts)})
    source = opened(tmp_path)["train"]
    assert [int(e["x"]) for e in source.examples([29, 0, 4, 28])] == [29, 0, 4, 28]
    assert source.where(4).endswith(f"{pattern.format(1)}.npy, row 1")
    (tmp_path / f"{pattern.format(5)}.npy").unlink()
    with pytest.raises(UserError, match="without a gap"):
        opened(tmp_path)


def test_numbered_names_are_separate_arrays(tmp_path):
    source = opened(save_arrays(tmp_path, {"x_1": VALUES, "x_2": VALUES}))["train"]
    assert list(source.schema.fields) == ["x_1", "x_2"]


def test_a_cut_off_file_is_refused_with_its_row(tmp_path):
    path = save_arrays(tmp_path, {"x": VALUES}) / "x.npy"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"x\.npy is cut off at row 7"):
        opened(tmp_path)


def test_an_object_array_is_refused_without_being_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    np.savez(tmp_path / "a.npz", x=np.array([Trap()]))
    with pytest.raises(UserError, match=r"a\.npz:x is an object array"):
        opened(tmp_path)
    assert not (tmp_path / "unpickled").exists()


def test_streamed_moments_match_numpy_despite_a_large_offset():
    values = np.random.default_rng(0).normal([1e12, 0, 5], [3, 1e-4, 0], (20_000, 3))
    found = statistics.moments(ArraySource.from_memory({"x": values}), ["x"])["x"]
    np.testing.assert_allclose(found["mean"], values.mean(axis=0), rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(
        found["deviation"], [*(values - [1e12, 0, 0]).std(axis=0)[:2], 1], rtol=1e-5
    )


def test_a_damaged_header_is_named_in_plain_words(tmp_path):
    np.save(path := tmp_path / "x.npy", np.zeros(3))
    path.write_bytes(path.read_bytes().replace(b"False", b"Falze"))
    with pytest.raises(UserError, match=r"x\.npy has no valid \.npy header\. Save it with np"):
        opened(tmp_path)


def test_inspect_counts_a_label_of_minus_one(tmp_path, lockstep):
    np.savez(tmp_path / "a.npz", image=np.zeros((3, 4, 4), "u1"), label=[-1, 0, 0])
    assert "-1 (1), 0 (2)" in lockstep("inspect", data=tmp_path).out
