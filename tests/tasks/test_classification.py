"""The classifier: its loss, metrics and crops, its networks, and starting from other weights."""

import csv
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
import tf_keras

from data_io.base.errors import UserError
from tasks import confusion, transforms
from tasks.classification import ImageClassification, augmentation
from tasks.models import backbones, pooling, pretrained
from tests import samples
from tests.fixtures import pytorch_logits


def fitted(counts, **options):
    task = ImageClassification(**options)
    task.fitted = {
        "classes": list(map(str, range(len(counts)))),
        "counts": counts,
        "image_size": 32,
    }
    return task


def test_the_loss_is_smoothed_and_weighted_cross_entropy():
    task = fitted([30, 10], label_smoothing=0.2, class_weights="balanced")
    found = task.losses(tf.constant([0, 1]), tf.math.log([[0.8, 0.2], [0.8, 0.2]]))["cross_entropy"]
    plain = -np.array([[0.9, 0.1], [0.1, 0.9]]) @ np.log([0.8, 0.2])
    assert found.numpy() == pytest.approx(plain * [2 / 3, 2])


def test_top_k_does_not_count_ties_as_hits():
    found = fitted([1] * 4, top_k=2).metrics(tf.range(4), tf.zeros([4, 4]))
    assert [value.numpy().mean() for value in found.values()] == [0.25, 0.5]


def test_precision_and_recall_follow_the_confusion_matrix():
    found = confusion.summarize(np.array([0, 0, 0, 1]), np.array([0, 1, 1, 1]), "abc")
    assert found["confusion_matrix"] == [[1, 2, 0], [0, 1, 0], [0, 0, 0]]
    assert [(c["precision"], c["recall"]) for c in found["per_class"].values()] == [
        (1, 1 / 3),
        (1 / 3, 1),
        (None, None),
    ]


@pytest.mark.parametrize("size", [(1, 1), (3, 500), (375, 500)])
def test_random_crops_stay_inside_and_within_their_bounds(size):
    draws = tf.random.stateless_uniform([300, transforms.CROP_DRAWS], [0, 0])
    crops = tf.function(
        lambda: tf.map_fn(
            lambda d: transforms.random_window(tf.constant(size), d, 0.08, 4 / 3, False),
            draws,
            fn_output_signature=tf.int32,
        )
    )().numpy()
    assert (crops[:, :2] >= 0).all() and (crops[:, 2:] >= 1).all()
    assert (crops[:, :2] + crops[:, 2:] <= size).all()
    if size == (375, 500):
        areas, aspects = crops[:, 2:].prod(axis=1) / np.prod(size), crops[:, 3] / crops[:, 2]
        assert 0.079 < areas.min() < 0.1 < 0.85 < areas.max()
        assert 0.74 < aspects.min() < 0.8 < 1.28 < aspects.max() < 1.35


@pytest.mark.long
def test_uint8_arrays_train_and_predict_as_they_evaluate(tmp_path, lockstep):
    labels = np.arange(40) % 2
    pixels = np.random.default_rng(0).integers(0, 100, (40, 12, 12)) + 100 * labels[:, None, None]
    data = samples.save_arrays(tmp_path / "data", {"x": pixels.astype(np.uint8), "y": labels})
    lockstep(
        "train", **samples.tiny_run("classify_small.gin", data, tmp_path / "run", TRAIN_STEPS=60)
    )
    scored = json.loads(
        lockstep("evaluate", model_dir=tmp_path / "run", split="train", json=True).out
    )
    lockstep("export", model_dir=tmp_path / "run", output=tmp_path / "export")
    lockstep("predict", model=tmp_path / "export", input=data, output=tmp_path / "a.csv")
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert (
        np.mean([int(row["label"]) == labels[int(row["id"])] for row in rows])
        == scored["accuracy"]
        > 0.9
    )


def test_model_gardens_resnet_50_has_the_published_size():
    model = fitted([1] * 1000, backbone=backbones.resnet).build_model()
    assert sum(weight.shape.num_elements() for weight in model.trainable_weights) == 25_557_032


def resnet_18_file(folder):
    """Random weights under torchvision's names and shapes."""
    rng, stored = (
        np.random.default_rng(0),
        {"fc.weight": np.zeros((1000, 512)), "fc.bias": np.zeros(1000)},
    )

    def add(conv, norm, *shape):
        stored[f"{conv}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        for role in ("weight", "bias", "running_mean", "running_var"):
            stored[f"{norm}.{role}"] = rng.uniform(0.5, 1, shape[0])

    add("conv1", "bn1", 64, 3, 7, 7)
    for stage, width in enumerate((64, 128, 256, 512), 1):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            halves = stage > 1 and block.endswith("0")
            add(f"{block}.conv1", f"{block}.bn1", width, width >> halves, 3, 3)
            add(f"{block}.conv2", f"{block}.bn2", width, width, 3, 3)
            if halves:
                add(f"{block}.downsample.0", f"{block}.downsample.1", width, width // 2, 1, 1)
    stored = {name: value.astype(np.float32) for name, value in stored.items()}
    folder.mkdir()
    safetensors.numpy.save_file(stored, folder / "model.safetensors")
    return stored


@pytest.mark.long
def test_fine_tuning_keeps_frozen_weights_and_later_needs_no_source(shapes, tmp_path, lockstep):
    stored = resnet_18_file(tmp_path / "weights")
    bindings = {
        "PRETRAINED": str(tmp_path / "weights"),
        "IMAGE_SIZE": 32,
        "TRAIN_STEPS": 1,
        "timm_resnet.frozen_stages": 3,
    }
    line = {
        "gin_file": "finetune_resnet18.gin",
        "data": shapes,
        "model_dir": tmp_path / "run",
        "bindings": bindings,
    }
    assert (
        "Newly initialised: head/kernel, head/bias. Not used: fc.bias, fc.weight"
        in lockstep("train", **line).err
    )
    saved = samples.saved(tmp_path / "run")
    for stage, kept in ((3, True), (4, False)):
        kernel = stored[f"layer{stage}.0.conv1.weight"].transpose(2, 3, 1, 0)
        assert np.array_equal(saved[f"model/layer{stage}.0/1/conv/kernel"], kernel) == kept
    assert np.array_equal(
        saved["model/layer4.0/downsample/norm/moving_mean"],
        stored["layer4.0.downsample.1.running_mean"],
    )
    shutil.rmtree(tmp_path / "weights")
    assert "finished at step 1" in lockstep("train", **line).err
    lockstep("export", model_dir=tmp_path / "run", output=tmp_path / "export")


def test_a_failed_download_says_what_to_do(monkeypatch):
    def fail(*_):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    with pytest.raises(UserError, match="set PRETRAINED to its folder"):
        pretrained.load(None, "timm/resnet18.a1_in1k", with_head=False)


def test_the_recipe_fits_itself_to_rare_defects_but_keeps_what_was_set(tmp_path, lockstep):
    resnet_18_file(tmp_path / "weights")
    for nth, name in enumerate(["sound"] * 9 + ["dent"] * 2):
        image = samples.encode(samples.picture(nth, (40, 80)), "PNG")
        samples.write(tmp_path / "parts" / name / f"{nth}.png", image)
    bindings = {
        "PRETRAINED": str(tmp_path / "weights"),
        "TRAIN_STEPS": 1,
        "GLOBAL_BATCH_SIZE": 2,
        "ImageClassification.min_crop_area": 1.0,
    }
    line = {"data": tmp_path / "parts", "model_dir": tmp_path / "run", "bindings": bindings}
    said = lockstep("train", gin_file="finetune_resnet18.gin", holdout=0, **line).err
    for choice in ("96x192 pixels", "drawn equally often", "sound is most of it", "'strongest'"):
        assert choice in said
    assert "min_crop_area" not in said and "flip_vertical" not in said


def test_the_strongest_pooling_keeps_half_of_a_speck_and_scores_the_normal_class_as_zero():
    maps = [tf_keras.Input([side, side, 1]) for side in (64, 32, 16)]
    model = tf_keras.Model(maps, pooling.by_strongest(maps, 2, 0.0, normal=1))
    model.set_weights([np.full(x.shape, 0.01 * (x.ndim > 1)) for x in model.get_weights()])
    inputs = [np.zeros((2, *x.shape[1:]), np.float32) for x in maps]
    inputs[0][0, 5, 5], inputs[0][1, :, :] = 9, 1  # A 3x3 kernel sees as much in either.
    (speck, normal), (stain, _) = model(inputs).numpy()
    assert (speck / stain, normal) == (pytest.approx(0.5, abs=0.01), 0)


def test_an_earlier_run_gives_its_backbone_to_one_with_other_classes(shapes, tmp_path, lockstep):
    lockstep(
        "train", **samples.tiny_run("classify_small.gin", shapes, tmp_path / "first", TRAIN_STEPS=4)
    )
    other = samples.write_images(tmp_path / "other", "a/1.jpg", "b/2.jpg", "c/3.jpg")
    bindings = {"Settings.init_from": str(tmp_path / "first"), "LEARNING_RATE": 0, "TRAIN_STEPS": 1}
    printed = lockstep(
        "train", **samples.tiny_run("classify_small.gin", other, tmp_path / "second", **bindings)
    ).err
    assert "Newly initialised: head/bias, head/kernel" in printed
    first, second = samples.saved(tmp_path / "first"), samples.saved(tmp_path / "second")
    assert np.array_equal(first["model/stem/conv/kernel"], second["model/stem/conv/kernel"])


def test_the_imported_resnet_18_gives_pytorchs_logits():
    """The stored logits are from PyTorch 2.13: see tests/fixtures/pytorch_logits.py."""
    task = fitted([1] * 1000, image_size=pytorch_logits.SIDE, backbone=pretrained.timm_resnet)
    model = task.build_model()
    try:
        pretrained.load(model, pytorch_logits.MODEL, with_head=True)
    except UserError as error:
        if "downloading it failed" not in str(error):
            raise
        pytest.skip("needs Hugging Face")
    expected = np.load(pytorch_logits.STORED)
    assert np.ptp(expected[0] - expected[1]) > 1  # The pictures matter.
    np.testing.assert_allclose(model(pytorch_logits.pictures()), expected, atol=1e-4)


@pytest.mark.long
def test_the_small_recipes_default_norm_gives_the_same_run_on_two_replicas(
    shapes, tmp_path, lockstep
):
    for name, flags in (("one", {}), ("two", {"cpu_replicas": 2})):
        line = samples.tiny_run("classify_small.gin", shapes, tmp_path / name, TRAIN_STEPS=4)
        del line["bindings"]["small_net.norm"]
        assert "BatchNorm sees" not in lockstep("train", **line, **flags).err
    one, two = samples.saved(tmp_path / "one"), samples.saved(tmp_path / "two")
    assert any("moving_variance" in name for name in one)
    for name in (name for name in one if name.startswith("model/")):
        np.testing.assert_allclose(one[name], two[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("alphas", [(0.4, 0), (0, 1.0), (0.4, 1.0)])
def test_mixed_labels_give_each_class_its_share_of_the_pixels(alphas):
    labels = np.arange(64) % 2
    images = np.broadcast_to(255 * labels[:, None, None, None], (64, 12, 20, 3)).astype(np.uint8)
    mixed, shares = augmentation.mix(tf.constant(images), tf.one_hot(labels, 2), *alphas)
    np.testing.assert_allclose(np.mean(mixed, axis=(1, 2, 3)) / 255, shares[:, 1], atol=0.5 / 255)
    np.testing.assert_allclose(np.sum(shares, axis=1), 1, atol=1e-6)
    assert np.sum((shares[:, 1] > 0.05) & (shares[:, 1] < 0.95)) > 16


@pytest.mark.long
def test_mixup_cutmix_and_rand_augment_give_one_run_on_any_replicas(shapes, tmp_path, lockstep):
    names = ("mixup", "cutmix", "rand_augment")
    mixing = {f"ImageClassification.{name}": 1.0 for name in names} | {"VIRTUAL_BATCH_SIZE": 4}
    runs = {"plain": ({}, 1), "one": (mixing, 1), "two": (mixing | {"MICROBATCH_SIZE": 2}, 2)}
    for name, (bindings, replicas) in runs.items():
        line = samples.tiny_run("classify_small.gin", shapes, tmp_path / name, **bindings)
        lockstep("train", cpu_replicas=replicas, **line)
    plain, one, two = (list(samples.losses(tmp_path / name).values()) for name in runs)
    assert one == pytest.approx(two, rel=1e-4) and one != pytest.approx(plain, rel=1e-3)
    lockstep("evaluate", model_dir=tmp_path / "two")
    lockstep("export", model_dir=tmp_path / "two", output=tmp_path / "model")
    lockstep("inspect", model_dir=tmp_path / "two", step=3, contact_sheet=tmp_path / "sheet.png")
