"""The journal from which `predict` carries on."""

import numpy as np
import pyarrow as pa
import pytest

from data_io.base.errors import UserError
from data_io.input_batches import InputBatch
from trainer.store.outputs import unfinished


def keys_of(ids, values):
    return unfinished.keys_of(InputBatch(np.array(ids), np.array(ids), {}), {"x": np.array(values)})


def found_in(rows, keys):
    return {
        place: row["y"]
        for places, table in rows.find(keys)
        for place, row in zip(places.tolist(), table.to_pylist(), strict=True)
    }


def stopped_after(path, *batches):
    with pytest.raises(KeyboardInterrupt), unfinished.open_journal(path, "job") as rows:
        for ids in batches:
            rows.append(keys_of(ids, ids), pa.table({"y": [f"row {x}" for x in ids]}))
        raise KeyboardInterrupt


def test_a_row_is_found_only_for_the_same_id_and_content(tmp_path):
    stopped_after(tmp_path / "rows", [0, 1], [2, 3])
    with unfinished.open_journal(tmp_path / "rows", "job") as rows:
        found = found_in(rows, keys_of([3, 1, 9, 0, 2], [3, 5, 2, 0, 2]))
    assert found == {0: "row 3", 3: "row 0", 4: "row 2"}


def test_damaged_and_cut_records_are_made_again(tmp_path):
    stopped_after(path := tmp_path / "rows", [0], [1], [2], [3])
    path.write_bytes(path.read_bytes().replace(b"row 1", b"row 9")[:-5])
    stopped_after(path, [4])
    with unfinished.open_journal(path, "job") as rows:
        assert found_in(rows, keys_of(range(5), range(5))) == {0: "row 0", 2: "row 2", 4: "row 4"}


def test_the_rows_of_version_1_are_made_again(tmp_path):
    path = tmp_path / "rows"
    path.write_bytes(
        b"Unfinished work of `lockstep predict`, version 1. Run it again to finish. a\n"
    )
    unfinished.require_ours(str(path))
    with unfinished.open_journal(path, "job") as rows:
        assert rows.is_empty


def test_a_second_process_is_refused_and_leaves_the_rows_alone(tmp_path):
    with unfinished.open_journal(path := tmp_path / "rows", "job") as rows:
        rows.append(keys_of([0], [0]), pa.table({"y": [1]}))
        refused = pytest.raises(UserError, match="Another process is writing")
        with refused, unfinished.open_journal(path, "another job"):
            pass
        assert [table.to_pylist() for table in rows] == [[{"y": 1}]]
