"""A reader who sets a breakpoint in `Task.losses` finds a short way up to `train`."""

import pathlib
import traceback

import pytest
import tensorflow as tf

import trainer
from tasks import Weighted
from tests.samples import ROOT, Regress, line_data

PACKAGES = [ROOT / name for name in ("trainer", "tasks", "data_io")]
MOST_FRAMES = 11


class Watched(Regress):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.whole_batch = kind == "whole batch"
        self.stacks = []

    @tf.autograph.experimental.do_not_convert
    def losses(self, targets, outputs):
        self.stacks.append(
            [
                frame.name
                for frame in traceback.extract_stack()
                if any(map(pathlib.Path(frame.filename).is_relative_to, PACKAGES))
            ]
        )
        errors = tf.square(outputs[:, 0] - targets)
        return {"error": Weighted(errors, tf.abs(targets)) if self.kind == "weighted" else errors}


@pytest.mark.parametrize(
    ("kind", "microbatch_size"), [("mean", None), ("weighted", 4), ("whole batch", None)]
)
def test_few_frames_lie_between_train_and_the_losses(kind, microbatch_size, tmp_path):
    task = Watched(kind)
    settings = trainer.Settings(train_steps=1, global_batch_size=8, microbatch_size=microbatch_size)
    trainer.train(task, line_data(40), tmp_path, settings)
    assert any(stack[0] == "train" and "train_step" in stack for stack in task.stacks)
    assert [stack for stack in task.stacks if len(stack) > MOST_FRAMES] == []
