"""Balanced classes and mixed data sets, with the scores that suit them."""

import json
import signal

import numpy as np
import pytest

from data_io import dataset, pipeline
from data_io.base.errors import UserError
from data_io.sources.arrays.source import ArraySource
from data_io.sources.groups import with_group_numbers
from tasks.classification import ImageClassification, alarms
from tests import samples
from trainer import Settings
from trainer.engine.evaluation import intervals
from trainer.engine.evaluation.aggregation import Evaluation
from trainer.jobs.setup import sampling


def test_mixed_data_keeps_its_shares_its_class_names_and_a_balance_within_each(tmp_path):
    own = samples.write_images(
        tmp_path / "own", "rare/0.jpg", *(f"sound/{n}.jpg" for n in range(9))
    )
    other = samples.write_images(tmp_path / "other", "dent/a.jpg", "dent/b.jpg", "rare/c.jpg")
    first, second = (samples.opened(path)["train"] for path in (own, other))
    mixed = dataset.mix_sources(first, {"other": second}, {"other": 0.25})
    task = ImageClassification(balance=1.0)
    task.schema, task.fitted = mixed.schema, task.fit(mixed)
    order = sampling.order_for(task, mixed, Settings(), None)
    plan = pipeline.Plan(mixed, 8, True, order=order, stop=1000)
    tags, examples = next(iter(pipeline.read(pipeline.ONLY_HOST, plan).rebatch(1000)))

    names = [name.decode() for name in examples["id"].numpy()]
    assert names == mixed.names(order.indexes(tags).numpy())
    assert [mixed.schema.classes[n] for n in examples["label"]] == [x.split("/")[0] for x in names]
    assert sum(name[-5].isalpha() for name in names) == pytest.approx(250, abs=1)
    assert (
        names.count("rare/0.jpg") == 250
    )  # Each class weighs alike, and the other set has half of `rare`.
    with pytest.raises(UserError, match="another balance"):
        sampling.order_for(task, mixed, Settings(), mixed.order(0))


@pytest.mark.long
def test_a_mixture_of_boxes_resumes_bit_for_bit_and_is_scored_on_its_own_data(
    voc, tmp_path, lockstep, at_step
):
    lockstep("pack", input=voc, output=tmp_path / "packed", max_side=48)

    def run(name, status=0):
        line = samples.tiny_run("detect.gin", voc, tmp_path / name)
        lockstep("train", status=status, mix=f"{tmp_path}/packed:0.4", **line)

    run("whole")
    at_step(6, lambda: signal.raise_signal(signal.SIGTERM))
    run("broken", status=143)
    run("broken")
    samples.assert_same_bits(tmp_path / "whole", tmp_path / "broken")
    assert (
        json.loads(lockstep("evaluate", model_dir=tmp_path / "whole", json=True).out)["examples"]
        == 7
    )


def interval_of(right, groups=None):
    source = with_group_numbers(ArraySource.from_memory({"x": right}), groups)
    figures = {"examples": len(right), "right": right.mean()}
    found = intervals.bootstrap(
        samples.Regress(), Evaluation(figures, {}, {"right": right}), source
    )
    return found.bounds["right"]


def test_an_interval_counts_a_group_once_however_many_photos_it_has():
    right, group = np.repeat(np.arange(100) % 5 > 0, 9).astype(float), np.arange(900) // 9
    for groups, independent in ((None, 900), (group, 100)):
        margin = 1.96 * np.sqrt(0.8 * 0.2 / independent)
        assert interval_of(right, groups) == pytest.approx(
            [0.8 - margin, 0.8 + margin], abs=margin / 6
        )
    assert interval_of(np.ones(900), group) == pytest.approx([0.9638, 1], abs=1e-4)


def test_a_threshold_is_the_highest_that_finds_enough():
    scores = np.array([0.9, 0.8, 0.7, 0.2, 0.1, 0.75, 0.3, 0.05])
    chosen = alarms.choose(scores, np.arange(8) < 5, 0.6)
    assert (chosen["found"], chosen["false_alarms"], chosen["sound"]) == (3, 1, 3)
    assert chosen["value"] == pytest.approx(0.7, rel=1e-3)
