"""TFLite and ONNX files answer as `predict` does, in a process without TensorFlow."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests import samples
from trainer.jobs.export import runtimes

LINE = """
import json, sys, zipfile
import numpy as np
from PIL import Image

path, *photos = sys.argv[1:]
pixels = np.stack([Image.open(photo) for photo in photos])
if path.endswith(".onnx"):
    import onnxruntime
    session = onnxruntime.InferenceSession(path)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    names = [output.name for output in session.get_outputs()]
    found = dict(zip(names, session.run(names, {"pixels": pixels})))
else:
    from ai_edge_litert.interpreter import Interpreter
    classes = zipfile.ZipFile(path).read("labels.txt").decode().splitlines()
    found = Interpreter(path).get_signature_runner()(pixels=pixels)
assert "tensorflow" not in sys.modules
print(json.dumps({"names": classes} | {name: x.tolist() for name, x in found.items()}))
"""
BRISK = {"TRAIN_STEPS": 60, "STEPS_PER_LOOP": 60, "CHECKPOINT_EVERY": 60, "LEARNING_RATE": 0.02}


def same_class(row, found, nth):
    assert found["probabilities"][nth] == pytest.approx(row["probabilities"], abs=1e-3)
    assert found["names"][np.argmax(found["probabilities"][nth])] == row["label"]
    assert found["alarm"][nth] == row["alarm"]


def same_boxes(row, found, nth):
    count = found["count"][nth]
    assert count and [found["names"][n] for n in found["classes"][nth][:count]] == row["labels"]
    for name in ("boxes", "scores"):
        np.testing.assert_allclose(found[name][nth][:count], row[name], atol=1e-3)


def same_mask(row, found, nth):
    mask, chances = np.array(found["mask"][nth]), np.array(found["probabilities"][nth])
    np.testing.assert_array_equal(mask, Image.open(row["mask"]))
    for index, name in list(enumerate(found["names"]))[1:]:
        best = chances[..., index][mask == index].max(initial=0)
        assert best == pytest.approx(row["scores"][name], abs=1e-3)


@pytest.mark.parametrize(
    ("recipe", "data", "compare"),
    [
        ("classify_small.gin", "shapes", same_class),
        pytest.param("detect.gin", "voc", same_boxes, marks=pytest.mark.long),
        pytest.param("segment.gin", "marked", same_mask, marks=pytest.mark.long),
    ],
)
def test_each_runtime_agrees_with_predict(request, tmp_path, lockstep, recipe, data, compare):
    run, answers, side = tmp_path / "run", tmp_path / "a.jsonl", samples.TINY[recipe]["IMAGE_SIZE"]
    bindings = BRISK | ({"Detection.min_score": 0.1} if data == "voc" else {})
    lockstep("train", **samples.tiny_run(recipe, request.getfixturevalue(data), run, **bindings))
    photos = []
    for n, size in enumerate([(side, side), (side, side // 2 if data == "voc" else side)], 1):
        image, square = samples.marked(n, size)[0], Image.new("RGB", (side, side), (114,) * 3)
        square.paste(image)
        samples.write(tmp_path / "new" / f"{n}.png", samples.encode(image, "PNG"))
        photos.append(samples.write(tmp_path / f"{n}.png", samples.encode(square, "PNG")))
    alarm = {"recall": 0.8, "normal_class": "blue"} if data == "shapes" else {}
    masks = {"masks": tmp_path / "masks"} if data == "marked" else {}
    lockstep("export", model_dir=run, output=tmp_path / "model", **alarm)
    flags = {"input": tmp_path / "new", "output": answers, "probabilities": True}
    lockstep("predict", model=tmp_path / "model", **flags, **masks)
    for name in runtimes.RUNTIMES:
        path = tmp_path / f"model.{name}"
        assert (
            "ms per image"
            in lockstep("export", model_dir=run, output=path, format=name, **alarm).err
        )
        found = json.loads(subprocess.check_output([sys.executable, "-c", LINE, path, *photos]))
        for nth, line in enumerate(answers.read_text().splitlines()):
            compare(json.loads(line), found, nth)


@pytest.mark.long
@pytest.mark.parametrize("name", runtimes.RUNTIMES)
def test_int8_is_kept_unless_it_scores_far_worse(name, shapes, tmp_path, lockstep, monkeypatch):
    lockstep("train", **samples.tiny_run("classify_small.gin", shapes, tmp_path / "run", **BRISK))
    flags = {
        "model_dir": tmp_path / "run",
        "output": tmp_path / "model",
        "format": name,
        "int8": True,
    }
    assert f"{name}, int8" in lockstep("export", **flags).err
    kept, runtime = flags["output"].read_bytes(), runtimes.RUNTIMES[name]
    convert = runtime.convert

    def blind(function, *others):
        return convert(
            tf.function(
                lambda pixels: function(tf.cast(tf.cast(pixels, tf.float32) / 99, tf.uint8)),
                function.input_signature,
            ),
            *others,
        )

    monkeypatch.setattr(runtime, "convert", blind)
    assert "worse than the checkpoint's" in lockstep("export", status=2, **flags).err
    assert flags["output"].read_bytes() == kept


@pytest.mark.long
@pytest.mark.parametrize("name", runtimes.RUNTIMES)
def test_an_int8_threshold_is_chosen_on_the_files_own_scores(name, tmp_path, lockstep):
    side = samples.TINY["classify_small.gin"]["IMAGE_SIZE"]
    for n in range(48):
        path = tmp_path / "data" / ("train", "validation")[n % 3 == 0] / "ab"[n % 2] / f"{n}.png"
        samples.write(path, samples.encode(samples.marked(n, (side, side))[0], "PNG"))
    lockstep("train", **samples.tiny_run("classify_small.gin", tmp_path / "data", tmp_path / "run"))
    flags = {"format": name, "int8": True, "recall": 1, "normal_class": "a", "max_drop": 1}
    lockstep("export", model_dir=tmp_path / "run", output=(path := tmp_path / f"m.{name}"), **flags)
    run, content = runtimes.RUNTIMES[name].load(path.read_bytes()), path.read_bytes()
    found = [run(np.array(Image.open(x))[None]) for x in tmp_path.glob("data/validation/b/*")]
    threshold = float(re.search(rb'"value": ([\d.e-]+)', content)[1])
    assert all(x["alarm"] for x in found)
    assert min(x["alarm_score"][0] for x in found) * (1 - 1e-4) == pytest.approx(threshold, 2e-6)


@pytest.mark.long
@pytest.mark.parametrize("name", runtimes.RUNTIMES)
def test_an_int8_detector_suppresses_in_floats_and_scores_as_its_checkpoint(
    name, voc, tmp_path, lockstep
):
    lockstep("train", **samples.tiny_run("detect.gin", voc, tmp_path / "run", **BRISK))
    flags = {"format": name, "int8": True, "max_drop": 0.05, "output": tmp_path / "model"}
    assert f"{name}, int8" in lockstep("export", model_dir=tmp_path / "run", **flags).err
