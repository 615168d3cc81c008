"""The detector's targets, loss, suppression and scores, and its export."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from data_io.schema import BOX_EDGES
from data_io.sources import subsets
from tasks.detection import network, scoring, suppression
from tasks.detection.anchors import BACKGROUND, IGNORED, Slots
from tasks.detection.task import Detection
from tasks.models.pretrained import timm_resnet
from tests import samples

SLOTS = Slots.lay_out(64, [(8, 8), (20, 20), (50, 50)], [[0], [1], [2]])


def test_zero_outputs_are_the_anchors_in_their_cells():
    boxes = SLOTS.decode(tf.zeros([84, 4])).numpy()
    assert boxes[[1, 64, 83]].tolist() == [[8, 0, 16, 8], [-2, -2, 18, 18], [23, 23, 73, 73]]


def test_slots_take_nearby_boxes_of_their_shape_and_ignore_crowds():
    boxes = tf.constant([[9.0, 9, 15, 15], [40, 40, 64, 64], [1, 30, 63, 31]])
    classes = SLOTS.assign(boxes, tf.constant([1, 0, 2]), tf.constant([False, True, False]))[
        "classes"
    ].numpy()
    assert (np.flatnonzero(classes == 1) == [1, 8, 9, 10, 17]).all()
    assert (classes == 2).any()  # It is like no anchor, and still has a slot.
    assert (classes[63], classes[0], (classes == 0).any()) == (IGNORED, BACKGROUND, False)


def test_an_image_without_boxes_is_all_background():
    found = SLOTS.assign(tf.zeros([0, 4]), tf.zeros([0], tf.int64), tf.zeros([0], tf.bool))
    assert set(found["classes"].numpy()) == {BACKGROUND}


def test_the_loss_equals_one_worked_out_by_hand():
    boxes, true = tf.constant([[[0.0, 0, 4, 4]] * 3]), tf.constant([[[2.0, 0, 6, 4]] * 3])
    found = network.losses(boxes, tf.ones([1, 3, 3]), true, tf.constant([[1, BACKGROUND, IGNORED]]))
    no = np.log1p(np.e)  # Cross-entropy at logit 1 is this, less the target. The overlap is 1/3.
    assert {name: float(value[0]) * 8 for name, value in found.items()} == pytest.approx(
        {"box_loss": 4 * 2 / 3, "object_loss": 2 * no - 1 / 3, "class_loss": 2 * no - 1}, rel=1e-5
    )


@pytest.mark.parametrize("index_dtype", [tf.int32, tf.int64])
def test_suppression_works_within_a_class_and_not_across_classes(index_dtype):
    boxes = tf.constant([[[0.1, 0.1, 0.5, 0.5], [0.12, 0.1, 0.5, 0.5], [0.1, 0.1, 0.5, 0.5]]])
    logits = tf.constant([[[1.0, 9, -9], [2, 9, -9], [0, -9, 9]]])
    found = suppression.suppress(boxes, logits, suppression.Limits(5, 0.1, 0.5), index_dtype)
    assert (int(found["count"][0]), found["classes"][0, :2].numpy().tolist()) == (2, [0, 1])
    assert float(found["boxes"][0, 0, 0]) == pytest.approx(0.12)


def test_suppression_keeps_the_boxes_that_tensorflows_own_op_does():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 0.6, (3, 400, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(0.05, 0.4, (3, 400, 2))], 2).astype("f")
    logits = rng.normal(size=(3, 400, 2)).astype("f")
    found = suppression.suppress(tf.constant(boxes), logits, suppression.Limits(100, 0.3, 0.4))
    scores = tf.reduce_prod(tf.sigmoid(logits), axis=2)
    for image, count in enumerate(found["count"]):
        kept = tf.image.non_max_suppression(boxes[image], scores[image], 100, 0.4, 0.3)
        np.testing.assert_array_equal(found["boxes"][image, :count], boxes[image][kept])


def test_augmentation_moves_boxes_with_the_pixels():
    image = Image.new("RGB", (200, 120))
    image.paste("white", (50, 30, 110, 60))
    edges = {name: [value] for name, value in zip(BOX_EDGES, (0.25, 0.25, 0.55, 0.5), strict=True)}
    example = tf.nest.map_structure(
        tf.constant,
        {"image": samples.encode(image), "box_label": np.array([0]), "box_crowd": np.array([0])},
    )
    example |= {name: tf.constant(value) for name, value in edges.items()}
    task = Detection(
        96,
        anchors=[(9, 9), (20, 20), (40, 40)],
        anchor_masks=[[2], [1], [0]],
        zoom=0.5,
        flip_horizontal=True,
        flip_vertical=True,
    )
    preprocess, seen = tf.function(task.preprocess), set()
    for seed in range(12):
        features, targets = preprocess(example, tf.constant([seed, 0]))
        rows, columns = np.nonzero(features["image"][..., 0] > 160)
        box = targets["boxes"].numpy()[targets["classes"] == 0][0]
        assert box == pytest.approx(
            [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1.5
        )
        seen.add(tuple(box))
    assert len(seen) == 12


def test_every_true_box_is_scored_however_many_and_difficult_ones_do_not_count(tmp_path):
    boxes = [("cat", x, y, x + 4, y + 4) for y in range(0, 60, 5) for x in range(0, 95, 5)][:200]
    xml = samples.voc_xml([*boxes, ("dog", 0, 0, 9, 9)]).replace(
        "<name>dog", "<difficult>1</difficult><name>dog"
    )
    samples.write(tmp_path / "a.xml", xml)
    samples.write(tmp_path / "a.jpg", samples.encode(samples.picture(size=(96, 64))))
    found = np.array([[box[1:] for box in boxes[:100]]]) / [96, 64, 96, 64]
    observed = {
        "boxes": found,
        "scores": np.ones((1, 100)),
        "classes": np.zeros((1, 100)),
        "count": np.array([100]),
    }
    scored = scoring.average_precision(observed, samples.opened(tmp_path)["train"], ["cat", "dog"])
    assert scored["ap50"] == pytest.approx(51 / 101)
    assert scored["per_class"]["dog"]["ap"] is None


@pytest.mark.long
def test_topology_does_not_change_a_detector_with_frozen_statistics(voc, tmp_path, lockstep):
    frozen = {
        "small_net.norm": "frozen",
        "Detection.head_norm": "frozen",
        "TRAIN_STEPS": 4,
        "Optimization.optimizer": "sgd",
        "LEARNING_RATE": 0.01,
    }
    lockstep(
        "train",
        holdout=0,
        train_splits="train,val",
        **samples.tiny_run("detect.gin", voc, tmp_path / "whole", **frozen),
    )
    lockstep(
        "train",
        holdout=0,
        train_splits="train,val",
        cpu_replicas=2,
        **samples.tiny_run("detect.gin", voc, tmp_path / "split", MICROBATCH_SIZE=2, **frozen),
    )
    whole, split = samples.saved(tmp_path / "whole"), samples.saved(tmp_path / "split")
    for name, value in whole.items():
        np.testing.assert_allclose(split[name], value, atol=1e-5, rtol=0, err_msg=name)
    assert samples.losses(tmp_path / "split") == pytest.approx(
        samples.losses(tmp_path / "whole"), rel=1e-5
    )


def independent_ap(folder, rows):
    """AP and AP50 by pycocotools at its defaults, from VOC files and `predict`'s rows."""
    truth, found, names = [], [], {}

    def entry(image, name, a, b, c, d):
        category = names.setdefault(name, len(names))
        return {
            "image_id": image,
            "category_id": category,
            "bbox": [a, b, c - a, d - b],
            "area": (c - a) * (d - b),
        }

    for image, row in enumerate(rows):
        stem = row["id"].rpartition("/")[2].removesuffix(".jpg")
        for thing in ElementTree.parse(folder / "Annotations" / f"{stem}.xml").findall("object"):
            edges = (float(thing.findtext(f"bndbox/{name[4:]}")) for name in BOX_EDGES)
            truth.append(
                entry(image, thing.findtext("name"), *edges) | {"id": len(truth) + 1, "iscrowd": 0}
            )
        for name, box, score in zip(row["labels"], row["boxes"], row["scores"], strict=True):
            found.append(entry(image, name, *box) | {"score": score})
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": n} for n in range(len(rows))],
        "categories": [{"id": n} for n in names.values()],
        "annotations": truth,
    }
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(found), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[:2].tolist()


@pytest.mark.long
def test_an_export_finds_the_boxes_that_evaluation_scored(voc, tmp_path, lockstep):
    # With no least score, even a barely trained model has 100 boxes an image, and some are right.
    bindings = {"TRAIN_STEPS": 2, "Detection.min_score": 0}
    lockstep("train", **samples.tiny_run("detect.gin", voc, tmp_path / "run", **bindings))
    (scored,) = samples.logged(tmp_path / "run", "validation")
    lockstep("export", model_dir=tmp_path / "run", output=tmp_path / "export")
    output = tmp_path / "boxes.jsonl"
    lockstep("predict", model=tmp_path / "export", input=voc, split="val", output=output)
    rows = list(map(json.loads, output.read_text().splitlines()))
    assert scored["ap"] > 0
    assert independent_ap(voc, rows) == pytest.approx([scored["ap"], scored["ap50"]], rel=1e-6)


@pytest.mark.long
def test_it_learns_and_pycocotools_agrees_on_its_predictions(voc, tmp_path, lockstep):
    bindings = {
        "TRAIN_STEPS": 250,
        "LEARNING_RATE": 0.01,
        "STEPS_PER_LOOP": 50,
        "CHECKPOINT_EVERY": None,
    }
    lockstep("train", **samples.tiny_run("detect.gin", voc, tmp_path / "run", **bindings))
    (scored,) = samples.logged(tmp_path / "run", "validation")
    assert scored["ap50"] > 0.8
    lockstep("export", model_dir=tmp_path / "run", output=tmp_path / "export")
    lockstep(
        "predict",
        model=tmp_path / "export",
        input=voc,
        split="val",
        output=tmp_path / "a.jsonl",
        draw=tmp_path / "drawn",
    )
    rows = list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    assert independent_ap(voc, rows) == pytest.approx([scored["ap"], scored["ap50"]], abs=1e-6)
    assert [Image.open(path).size for path in (tmp_path / "drawn").iterdir()] == [(96, 64)] * 7


def test_counting_an_image_twice_gives_the_precision_of_a_set_that_has_it_twice(voc):
    source, rng = samples.opened(voc)["validation"], np.random.default_rng(0)
    true = np.stack([scoring.true_boxes(example) for example in source.examples()])
    observed = {
        "boxes": np.tile(true, (1, 3, 1)) + rng.normal(0, 0.03, (7, 6, 4)),
        "classes": np.stack([np.tile(example["box_label"], 3) for example in source.examples()]),
        "scores": rng.random((7, 6)),
        "count": np.full(7, 6),
    }
    chosen = np.array([0, 0, 0, 2, 3, 3, 6])
    twice = {name: values[chosen] for name, values in observed.items()}
    expected = scoring.average_precision(twice, subsets.subset(source, chosen), ["blue", "red"])
    found = scoring.resummarizer(observed, source, ["blue", "red"])(np.bincount(chosen))
    assert found == pytest.approx({name: expected[name] for name in found})


def test_a_light_last_stage_takes_the_place_of_the_backbones(voc):
    source, shapes = samples.opened(voc)["train"], {}
    for is_light in (False, True):
        task = Detection(64, timm_resnet, light_last_stage=is_light)
        task.schema, task.fitted = source.schema, task.fit(source)
        model = task.build_model()
        shapes[is_light] = model.output["logits"].shape.as_list()
        assert any(x.name.startswith("layer4") for x in model.weights) != is_light
    assert shapes[True] == shapes[False]
