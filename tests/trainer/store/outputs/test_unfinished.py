"""The journal from which `predict` carries on."""

import pytest

from data_io.base.errors import UserError
from data_io.unlabelled import Input
from trainer.store.outputs import unfinished


def test_a_damaged_row_of_unfinished_answers_is_made_again(tmp_path):
    path, inputs = tmp_path / "rows", [Input(nth, {"x": nth}) for nth in range(3)]
    with pytest.raises(KeyboardInterrupt), unfinished.open_journal(path, "job") as rows:
        for one in inputs:
            rows.add(rows.reserve(one), one, {"y": 100 + one.id})
        raise KeyboardInterrupt
    path.write_bytes(path.read_bytes().replace(b": 101}", b": 901}"))
    with unfinished.open_journal(path, "job") as rows:
        assert [rows.reserve(one) for one in inputs] == [None, 1, None]
        assert list(rows) == [{"y": 100}, {"y": 102}]


def test_a_second_process_is_refused_and_leaves_the_rows_alone(tmp_path):
    path, item = tmp_path / "rows", Input(0, {"x": 0})
    with unfinished.open_journal(path, "job") as rows:
        rows.add(rows.reserve(item), item, {"y": 1})
        refused = pytest.raises(UserError, match="Another process is writing")
        with refused, unfinished.open_journal(path, "another job"):
            pass
        assert list(rows) == [{"y": 1}]
