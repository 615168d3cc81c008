"""Pixels of other depths and orders become the 8-bit picture that they stand for."""

import json

import numpy as np
import pytest
from PIL import Image

from data_io.base.errors import UserError
from data_io.images import decode
from tasks.classification import ImageClassification
from tests import samples

RAMP = np.arange(256).reshape(16, 16)
COLOURS = np.stack([RAMP, RAMP.T, 255 - RAMP], -1).astype(np.uint8)


def write_ramps(folder, convert, suffix="png"):
    for name, ramp in {"across": RAMP, "down": RAMP.T}.items():
        (folder / name).mkdir(parents=True)
        for shift in range(6):
            Image.fromarray(convert(np.roll(ramp, shift))).save(folder / name / f"{shift}.{suffix}")
    return folder


@pytest.mark.parametrize(
    ("convert", "suffix"),
    [
        (lambda ramp: (ramp * 4).astype(np.uint16), "png"),
        (lambda ramp: (ramp * 16).astype(np.uint16), "tif"),
        (lambda ramp: (ramp * 256).astype(np.uint16), "png"),
        (lambda ramp: ramp.astype(np.int32), "tif"),
        (lambda ramp: (ramp * 8 - 1024).astype(np.int32), "tif"),
    ],
    ids=["10 bits", "12 bits", "16 bits", "8 bits in 32", "signed"],
)
def test_high_depth_images_use_the_whole_range(tmp_path, convert, suffix):
    source = samples.opened(write_ramps(tmp_path, convert, suffix))["train"]
    (first,) = (x["image"] for x in source.examples() if x["id"].startswith(b"across/0."))
    np.testing.assert_array_equal(decode.decode_bytes(first)[..., 0], RAMP)


@pytest.mark.long
def test_an_export_scales_high_depth_images_as_training_did(tmp_path, lockstep):
    deep = write_ramps(tmp_path / "deep", lambda ramp: (ramp * 16).astype(np.uint16))
    plain = write_ramps(tmp_path / "plain", lambda ramp: ramp.astype(np.uint8))
    run, export = tmp_path / "run", tmp_path / "export"
    lockstep("train", **samples.tiny_run("classify_small.gin", deep, run, TRAIN_STEPS=2))
    lockstep("export", model_dir=run, output=export)
    predictions = []
    for folder in (deep, plain):
        lockstep(
            "predict", model=export, input=folder, output=(path := tmp_path / "predictions.jsonl")
        )
        predictions.append([json.loads(row)["score"] for row in path.read_text().splitlines()])
    assert predictions[0] == predictions[1] and len(set(predictions[0])) > 6
    wider = write_ramps(tmp_path / "wider", lambda ramp: (ramp * 256).astype(np.uint16))
    assert (
        "beyond white" in lockstep("predict", model=export, input=wider, output=path, status=2).err
    )


@pytest.mark.parametrize(
    ("pixels", "labels"),
    [
        (COLOURS.transpose(2, 0, 1), [1, 0, 2]),
        (COLOURS, np.eye(3, dtype=np.float32)[[1, 0, 2]]),
        (COLOURS / np.float32(255), [1, 0, 2]),
        (COLOURS.astype(np.uint16) * 16, [1, 0, 2]),
    ],
    ids=["channels first", "one-hot", "floats", "12 bits"],
)
def test_arrays_as_frameworks_save_them_give_the_same_examples(tmp_path, pixels, labels):
    arrays = {"x_train": np.stack([pixels] * 3), "y_train": np.array(labels)}
    source = samples.opened(samples.save_arrays(tmp_path, arrays))["train"]
    task = ImageClassification(image_size=16)
    task.schema = source.schema.select(task.fields(source.schema))
    task.fitted = task.fit(source)
    preprocessed = [task.preprocess(example, None) for example in source.examples()]
    assert [int(label) for _, label in preprocessed] == [1, 0, 2]
    np.testing.assert_array_equal(preprocessed[0][0], COLOURS)


def test_one_hot_pixel_does_not_darken_the_set(tmp_path):
    write_ramps(tmp_path, lambda ramp: (ramp * 16).astype(np.uint16))
    Image.fromarray(np.where(RAMP, RAMP, 65535).astype(np.uint16)).save(tmp_path / "down/hot.png")
    with pytest.raises(UserError, match=r"hot.png has the value 65,535.*= \(0, 4096\)"):
        samples.opened(tmp_path)
    assert samples.opened(tmp_path, pixel_range=(0, 4096))["train"].schema.pixel_range == (0, 4096)
