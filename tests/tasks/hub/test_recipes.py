"""The recipes that start from the Hub, through the command line, on tiny models."""

import json

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from data_io.schema import Field, Schema
from tasks.hub.text_classification import TextClassification
from tests import samples
from tests.tasks.hub import presets
from tests.tasks.hub.presets import keras_hub
from tests.trainer.jobs.check import test_gpus

SHORT = {"EPOCHS": None, "GLOBAL_BATCH_SIZE": 4, "STEPS_PER_LOOP": 2}


def test_a_text_classifier_learns_and_its_export_takes_strings(tmp_path, lockstep):
    data, run = presets.write_reviews(tmp_path / "reviews.csv"), tmp_path / "run"
    bindings = SHORT | {"PRETRAINED": presets.encoder(tmp_path / "bert"), "SEQUENCE_LENGTH": 8}
    bindings |= {"TRAIN_STEPS": 120, "LEARNING_RATE": 0.003, "TextClassification.bucket_count": 2}
    lockstep("train", gin_file="finetune_text.gin", data=data, model_dir=run, bindings=bindings)
    assert samples.logged(run, "validation")[-1]["label/accuracy"] == 1
    assert np.mean([line["real_share"] for line in samples.logged(run)]) > 0.8

    lockstep("export", model_dir=run, output=tmp_path / "export")
    new = samples.write(tmp_path / "new.csv", f"text\nthe BLUE\nred {'thing ' * 20}\n")
    lockstep("predict", model=tmp_path / "export", input=new, output=tmp_path / "answers.csv")
    assert pd.read_csv(tmp_path / "answers.csv")["label"].tolist() == ["blue", "red"]


def test_a_pair_of_texts_becomes_one_sequence_with_two_types_of_token(tmp_path):
    task = TextClassification(["a", "b"], ["label"], pretrained=presets.encoder(tmp_path))
    task.schema = Schema(dict.fromkeys(["a", "b", "label"], Field("string", kind="category")))
    pair = {"a": tf.constant(["Red"]), "b": tf.constant(["a thing"])}
    token_ids, token_types = task.sequences().tokenization.tokenize(pair).values()
    assert token_ids.to_list() == [[2, 5, 3, 10, 12, 3]]
    assert token_types.to_list() == [[0, 0, 0, 1, 1, 1]]


def loss_of_answers(preset, data):
    """The mean over the answers' tokens and ends, by KerasHub alone and a document at a time."""
    backbone = keras_hub.models.Backbone.from_preset(str(preset))
    tokenizer = keras_hub.tokenizers.Tokenizer.from_preset(str(preset))
    end, losses = tokenizer.end_token_id, []
    for line in map(json.loads, data.read_text().splitlines()):
        prompt, answer = (list(tokenizer(line[name])) for name in ("prompt", "answer"))
        ids = np.array([[end, *prompt, *answer, end]])
        states = backbone({"token_ids": ids, "padding_mask": np.ones_like(ids)})
        logits = backbone.token_embedding(states, reverse=True)[0, :-1]
        losses += list(
            tf.nn.sparse_softmax_cross_entropy_with_logits(ids[0, 1:], logits)[len(prompt) :]
        )
    return np.mean(losses), len(losses)


@pytest.mark.parametrize("kind", samples.only_quick(["gpt2", "qwen"], "gpt2"))
def test_adapters_learn_the_answers_and_only_they_are_saved(tmp_path, lockstep, kind):
    data, run = presets.write_answers(tmp_path / "answers.jsonl"), tmp_path / "run"
    validation = samples.write(tmp_path / "other.jsonl", data.read_text().replace(" is", " as"))
    preset = presets.decoder(tmp_path / "decoder", kind)
    bindings = SHORT | {"PRETRAINED": preset, "SEQUENCE_LENGTH": 16, "LORA_RANK": 2}
    bindings |= {"TRAIN_STEPS": 8, "LEARNING_RATE": 0.03}
    flags = {"gin_file": "language_model.gin", "data": data, "eval_data": validation}
    lockstep("train", model_dir=run, bindings=bindings, **flags)
    weights = [name for name in samples.saved(run) if name.startswith("model/")]
    assert len(weights) == 4 and all("lora" in name for name in weights)
    assert "likeliest tokens" in (run / "report.html").read_text()

    lockstep("export", model_dir=run, output=tmp_path / "export")
    loss, tokens = loss_of_answers(tmp_path / "export", validation)
    scores = samples.logged(run, "validation")[-1]
    assert scores["tokens"] == tokens == 24 * 4
    assert scores["perplexity"] == pytest.approx(np.exp(loss), rel=1e-4)
    assert loss < loss_of_answers(preset, validation)[0]

    presets.decoder(tmp_path / "decoder", kind, seed=1)
    assert "frozen weights" in lockstep("evaluate", model_dir=run, status=2).err


def test_an_image_backbone_gets_the_pixels_that_it_expects(tmp_path, lockstep):
    preset, run = presets.image_backbone(tmp_path / "vit"), tmp_path / "run"
    picture = (presets.write_colours(tmp_path / "data") / "b" / "29.png").read_bytes()
    bindings = SHORT | {"PRETRAINED": preset, "TRAIN_STEPS": 30, "LEARNING_RATE": 0.02}
    flags = {"gin_file": "finetune_images.gin", "data": tmp_path / "data"}
    lockstep("train", model_dir=run, bindings=bindings, **flags)
    assert samples.logged(run, "validation")[-1]["accuracy"] == 1

    lockstep("export", model_dir=run, output=tmp_path / "export")
    export = tf.saved_model.load(tmp_path / "export")
    pixels = (np.asarray(samples.picture(29, (16, 16), channel=2))[None] / 255 - 0.5) / 0.25
    tokens = keras_hub.models.Backbone.from_preset(preset)(pixels).numpy()
    saved = samples.saved(run)
    logits = np.hstack([tokens[:, 0], tokens.mean(1)]) @ saved["model/head/kernel"]
    expected = tf.nn.softmax(logits + saved["model/head/bias"])
    served = export.predict({"image": tf.constant([picture])})["probabilities"]
    np.testing.assert_allclose(served, expected, atol=1e-4)


@pytest.mark.long
@test_gpus.pytestmark
@pytest.mark.parametrize("recipe", presets.RECIPES)
def test_the_recipes_run_on_the_stand_in_gpus(recipe, tmp_path):
    task, settings, data = presets.tiny_job(recipe, tmp_path)
    assert "no large tensor goes to the host" in test_gpus.rehearsed(task, data, settings, tmp_path)
