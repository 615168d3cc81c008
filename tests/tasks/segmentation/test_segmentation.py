"""Every pixel is counted once, and an export marks the pixels that evaluation scored."""

import json

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import trainer
from tasks.segmentation import crops, network
from tasks.segmentation.task import Segmentation
from tasks.segmentation.tiling import Tiling
from tests import samples


@given(st.integers(1, 120), st.integers(1, 120))
@settings(max_examples=40)
def test_tiles_hold_each_pixel_once_and_join_up_again(height, width):
    tiling, values = Tiling(32), 1000 + np.arange(height * width).reshape(height, width, 1)
    tiles = tiling.cut_mask(tf.constant(values)).numpy()
    assert sorted(tiles[tiles >= 1000]) == values.ravel().tolist()
    assert len(tiles) == tiling.counts(np.array([height, width])).prod()
    joined = tiling.join(tiles[None], tf.constant([[height, width]]))
    np.testing.assert_array_equal(joined[0], values[..., 0])


def test_a_crop_that_is_aimed_holds_a_mark_of_either_class_however_small():
    mask = np.zeros((200, 300, 1), np.uint8)
    mask[:50, :50], mask[199, 299] = 1, 2
    window = tf.function(lambda draws: crops.window(tf.constant(mask), tf.constant(32), draws, 1.0))
    found = []
    for draws in np.random.default_rng(0).random((100, crops.DRAWS), np.float32):
        top, left, height, width = window(draws).numpy()
        found.append(mask[top : top + height, left : left + width].max())
    assert np.bincount(found) == pytest.approx([0, 50, 50], abs=12) and 0 not in found


def test_the_losses_leave_out_ignored_pixels_and_pool_the_others():
    mask = tf.constant([[[[1, 1, 0, 255]]], [[[0, 0, 0, 0]]]], tf.uint8)
    chances = np.array([[0.8, 0.6, 0.1, 0.9], [0.2, 0.2, 0.2, 0.2]], np.float32)[:, None, None]
    terms = network.losses(mask, tf.math.log(tf.stack([1 - chances, chances], -1)))
    found = {
        name: np.average(x.values, weights=np.asarray(x.weights, float))
        for name, x in terms.items()
    }
    assert found == pytest.approx(
        {
            "cross_entropy": -np.log([0.8, 0.6, 0.9, 0.8, 0.8, 0.8, 0.8]).mean(),
            "batch_dice_loss": 1 - 2 * 1.4 / (2 + 1.5 + 0.8),
            "image_dice_loss": 1 - 2 * 1.4 / (2 + 1.5),
        },
        abs=1e-3,
    )


def assert_masks_score_as_evaluated(marked, rows, scored):
    true, found = (
        np.concatenate([np.ravel(Image.open(path)) for path in paths])
        for paths in (sorted((marked / "masks" / "val").iterdir()), [row["mask"] for row in rows])
    )
    for index, name in ((1, "red"), (2, "blue")):
        both, either = (
            ((true == index) & (found == index)).sum(),
            ((true == index) | (found == index)).sum(),
        )
        assert scored["per_class"][name]["iou"] == pytest.approx(both / either)
        assert sum(row["pixels"][name] for row in rows) == (found == index).sum()


@pytest.mark.long
def test_an_export_marks_the_pixels_that_evaluation_scored(marked, tmp_path, lockstep):
    run, model, output = tmp_path / "run", tmp_path / "model", tmp_path / "masks.jsonl"
    bindings = {
        "TRAIN_STEPS": 30,
        "STEPS_PER_LOOP": 30,
        "CHECKPOINT_EVERY": 30,
        "LEARNING_RATE": 0.05,
    }
    lockstep("train", **samples.tiny_run("segment.gin", marked, run, **bindings))
    (scored,) = samples.logged(run, "validation")
    lockstep("export", model_dir=run, output=model)
    images = marked / "images" / "val"
    lockstep("predict", model=model, input=images, output=output, masks=tmp_path / "masks")
    assert scored["iou"] > 0
    assert_masks_score_as_evaluated(
        marked, list(map(json.loads, output.read_text().splitlines())), scored
    )


@pytest.mark.long
def test_it_learns_and_its_masks_have_the_scores_of_its_evaluation(marked, tmp_path, lockstep):
    run, model, answers = tmp_path / "run", tmp_path / "model", tmp_path / "answers.jsonl"
    brisk = {
        "TRAIN_STEPS": 100,
        "STEPS_PER_LOOP": 100,
        "CHECKPOINT_EVERY": 100,
        "LEARNING_RATE": 0.03,
    }
    lockstep("train", **samples.tiny_run("segment.gin", marked, run, **brisk))
    (scored,) = samples.logged(run, "validation")
    assert scored["dice"] > 0.8 and "Predictions are tinted" in (run / "report.html").read_text()

    large = samples.marked(1, (150, 90))
    samples.write(tmp_path / "new" / "large.png", samples.encode(large[0], "PNG"))
    for nth in range(21, 28):
        (tmp_path / "new" / f"{nth}.png").symlink_to(marked / "images" / "val" / f"{nth}.png")
    lockstep("export", model_dir=run, output=model)
    folders = {"masks": tmp_path / "masks", "draw": tmp_path / "drawn"}
    lockstep("predict", model=model, input=tmp_path / "new", output=answers, **folders)
    *rows, last = map(json.loads, answers.read_text().splitlines())
    assert (np.asarray(Image.open(last["mask"])) == np.asarray(large[1])).mean() > 0.98
    assert_masks_score_as_evaluated(marked, rows, scored)

    samples.write(next(folders["masks"].iterdir()), samples.encode(large[1], "PNG"))
    refused = lockstep(
        "predict", status=2, model=model, input=tmp_path / "new", output=answers, **folders
    )
    assert "Choose another --masks" in refused.err


@pytest.mark.long
def test_a_run_on_images_of_several_tiles_is_exported(tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (12, 40, 40, 3), np.uint8)
    data = {"image": image, "mask": (image[..., 0] > 200).astype(np.uint8)}
    chosen = trainer.Settings(1, global_batch_size=2)
    trainer.train(Segmentation(32, decoder_width=4), data, tmp_path / "run", chosen)
    assert (
        trainer.export(Segmentation(32, decoder_width=4), tmp_path / "run", tmp_path / "out") == 1
    )
