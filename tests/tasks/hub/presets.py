"""Tiny models with random weights, saved as KerasHub saves its own."""

import json
import string

import keras
import pytest

from tests import samples
from trainer.cli import config

keras_hub = pytest.importorskip("keras_hub")
SIZES = {"num_layers": 1, "hidden_dim": 16, "intermediate_dim": 16}
WORDS = ["red", "green", "blue", "the", "is", "a", "very", "thing"]
LETTERS = ["<|endoftext|>", "Ġ", *string.ascii_lowercase, "Ġa"]


def save(folder, *parts):
    for part in parts:
        part.save_to_preset(str(folder))
    return str(folder)


def encoder(folder):
    keras.utils.set_random_seed(0)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    backbone = keras_hub.models.BertBackbone(len(vocabulary), num_heads=2, **SIZES)
    return save(folder, backbone, keras_hub.models.BertTokenizer(vocabulary, lowercase=True))


def decoder(folder, kind="gpt2", seed=0):
    keras.utils.set_random_seed(seed)
    models = keras_hub.models
    if kind == "gpt2":
        backbone = models.GPT2Backbone(len(LETTERS), num_heads=2, max_sequence_length=32, **SIZES)
        tokenizer = models.GPT2Tokenizer({x: n for n, x in enumerate(LETTERS)}, ["Ġ a"])
    else:
        letters = [*LETTERS, "<|im_end|>"]
        backbone = models.QwenBackbone(
            len(letters), num_query_heads=2, num_key_value_heads=1, **SIZES
        )
        tokenizer = models.QwenTokenizer({x: n for n, x in enumerate(letters)}, ["Ġ a"])
    for weight in backbone.weights:  # Large enough for a neighbour in a row to matter.
        if weight.ndim > 1:
            weight.assign(keras.random.normal(weight.shape, stddev=0.3))
    return save(folder, backbone, tokenizer)


def image_backbone(folder):
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.ViTBackbone((16, 16, 3), 8, 1, 2, 16, 16)
    scaling = {"size": {"shortest_edge": 16}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    samples.write(folder / "preprocessor_config.json", json.dumps(scaling))
    return save(folder, backbone)


def write_reviews(path, count=60):
    rows = [
        f"{'very ' * (n % 5)}{WORDS[n % 3].title()} {WORDS[3 + n // 15 % 5]},{WORDS[n % 3]}"
        for n in range(count)
    ]
    return samples.write(path, "\n".join(["text,label", *rows]))


def write_answers(path, count=24):
    lines = [{"prompt": f"{string.ascii_lowercase[n]} is", "answer": " a b"} for n in range(count)]
    return samples.write(path, "\n".join(map(json.dumps, lines)))


def write_colours(folder):
    for n in range(30):
        picture = samples.encode(samples.picture(n, (16, 16), channel=n % 3), "PNG")
        samples.write(folder / "rgb"[n % 3] / f"{n}.png", picture)
    return folder


def tiny_job(recipe, folder):
    """Returns the task, the settings and the data of a recipe on a tiny model."""
    make_preset, write_data, file_name, bindings = RECIPES[recipe]
    bindings = bindings | {"PRETRAINED": make_preset(folder / "preset"), "GLOBAL_BATCH_SIZE": 8}
    bindings |= {"TRAIN_STEPS": 4}
    parsed = config.parse([recipe], [f"{name}={value!r}" for name, value in bindings.items()])
    return parsed.task(), parsed.settings(), write_data(folder / file_name)


RECIPES = {
    "finetune_text.gin": (encoder, write_reviews, "data.csv", {"SEQUENCE_LENGTH": 8}),
    "language_model.gin": (
        decoder,
        write_answers,
        "data.jsonl",
        {"SEQUENCE_LENGTH": 16, "LORA_RANK": 2},
    ),
    "finetune_images.gin": (image_backbone, write_colours, "data", {}),
}
