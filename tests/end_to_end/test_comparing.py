"""What `report` adds to a run's own page: wrong labels, and other runs."""

import html
import re
import shutil

import pytest

from tests import samples
from trainer.cli.main import main


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    data = samples.write_shapes(root / "data")
    shutil.move(data / "train/=green/1.jpeg", data / "train/blue/wrong.jpeg")
    for name, rate in (("<a>", 0.02), ("b", 0.01)):
        brisk = {
            "TRAIN_STEPS": 40,
            "STEPS_PER_LOOP": 20,
            "CHECKPOINT_EVERY": 40,
            "LEARNING_RATE": rate,
        }
        line = samples.tiny_run("classify_small.gin", data, root / name, **brisk)
        assert main(samples.command_line("train", **line)) == 0
    return root


def rows_below(page, title):
    table = page.read_text().partition(title)[2].partition("</table>")[0]
    return [
        list(map(html.unescape, re.findall(r"<t[dh]>(.*?)</t", row)))
        for row in table.split("<tr>")[1:]
    ]


@pytest.mark.long
def test_a_wrong_label_heads_the_list_of_suspects(runs, lockstep):
    lockstep("report", model_dir=runs / "<a>")
    name, why = rows_below(runs / "<a>" / "report.html", "likeliest of 45")[1]
    assert name == "train/blue/wrong.jpeg" and "more like =green" in why


def test_runs_are_compared_by_what_differs(runs, lockstep, tmp_path):
    both, page = [f"--model_dir={runs / name}" for name in ("<a>", "b")], tmp_path / "both.html"
    lockstep("report", *both, output=page)
    assert rows_below(page, "Settings that differ") == [
        ["setting", "<a>", "b"],
        ["optimization.learning_rate", "0.02", "0.01"],
    ]
    assert "<a>" not in page.read_text() and "accuracy (validation)" in page.read_text()
    page.write_text("mine")
    assert "not as Lockstep wrote it" in lockstep("report", *both, output=page, status=2).err
