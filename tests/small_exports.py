"""Two small SavedModels that differ in every file, and telling which of them a folder holds."""

import json
import shutil
from pathlib import Path

import tensorflow as tf

from data_io.storage import versioned
from trainer.jobs.predict.predictor import Predictor
from trainer.model import tracing
from trainer.store.outputs import exports
from trainer.store.outputs.export_files import METADATA

# Any mix of the two gives another answer.
ANSWERS = {"old": 1111.0, "new": 2222.0}
USERS_FILES = ("notes.txt", "assets/photo.jpg", "variables/mine.npy", "assets.extra/card.md")


def make(home, name, also=lambda x: x):
    """Its answer has a digit each from its graph, its weights, an asset and a lookup table."""
    digit, folder = ANSWERS[name] % 10, home / name
    folder.mkdir()
    for asset in ("digit.txt", f"only_{name}.txt"):
        (folder / asset).write_text(str(digit))
    module = tf.Module()
    module.weights = [tf.Variable(digit)]
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)
    table.insert(["digit"], [digit])
    assets = [tf.saved_model.Asset(str(folder / x)) for x in ("digit.txt", f"only_{name}.txt")]
    module.resources = [table, *assets]
    module.classes = tf.Variable([name])

    def predict(inputs):
        from_asset = tf.strings.to_number(tf.io.read_file(assets[0].asset_path))
        total = 1000 * digit + 100 * module.weights[0] + 10 * from_asset
        return {"y": also(inputs["x"]) * (total + table.lookup(tf.constant("digit")))}

    specs = {"x": tf.TensorSpec([None], tf.float32, "x")}
    module.predict = tf.function(predict, input_signature=[specs])
    tf.saved_model.save(module, str(folder / "export"), signatures=module.predict)
    metadata = {"classes": [name], "inputs": tracing.spec_to_json(specs)}
    versioned.write_versioned(folder / "export" / METADATA, 1, metadata)
    return folder / "export"


def export(made, target):
    exports.require_free(target)
    with exports.staged(target) as scratch:
        shutil.copytree(made, scratch)


def answer_of(model):
    return model.predict({"x": tf.ones(1)})["y"].item()


def by_predict(folder):
    model = Predictor(folder)
    (name,) = model.classes
    assert answer_of(model) == ANSWERS[name]
    return name


def by_tensorflow(folder):
    model = tf.saved_model.load(str(folder))
    name = model.classes.numpy()[0].decode()
    assert model.signatures["serving_default"](x=tf.ones(1))["y"].numpy() == ANSWERS[name]
    return name


def by_session(folder):
    """As TensorFlow Serving loads it: by the graph's own restore op."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        loaded = tf.compat.v1.saved_model.load(session, ["serve"], str(folder))
        signature = loaded.signature_def["serving_default"]
        (answer,) = session.run(signature.outputs["y"].name, {signature.inputs["x"].name: [1]})
    return {value: name for name, value in ANSWERS.items()}[answer]


def held_by(folder):
    """'old' or 'new', on which every way of reading a local folder must agree."""
    name = by_predict(folder)
    assert by_tensorflow(folder) == by_session(folder) == name
    metadata = json.loads(Path(folder, METADATA).read_text())
    assert metadata.get("classes", [name]) == [name]
    return name


def add_users_files(folder):
    for name in USERS_FILES:
        (folder / name).write_text(name)


def contents(folder):
    """Of all but the lock, by name. A link shows as such."""
    paths = [x for x in folder.rglob("*") if x != folder / ".lock" and not x.is_dir()]
    return {str(x.relative_to(folder)): x.is_symlink() or x.read_bytes() for x in paths}


def with_users_files(made):
    return contents(made) | {name: name.encode() for name in USERS_FILES}
