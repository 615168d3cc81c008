"""Measures the recipes for text: their speed beside Keras `fit`, and their memory on large text."""

import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.footprint import measure_command
from benchmarks.harness import assemble_recipe, binding_flags, compare, lockstep_over_others
from benchmarks.turns import Contender
from benchmarks.workspace import Workspace
from data_io.sequences import storing
from tasks.base import row_format_of
from tasks.hub.pretrained import Pretrained, keras_hub
from trainer.jobs.setup.assembly import Assembly


def text_classifier(workspace: Workspace) -> None:
    """Compares the real tokens a second of `finetune_text.gin` with those of `fit`."""
    data = workspace.data / "text" / "banking-train.csv"
    job = assemble_recipe("finetune_text.gin", str(data), "OUTPUTS = ['category']")
    model = job.task.build_model()
    model.compile("adamw", keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def to_batch(token_ids: tf.Tensor) -> Any:
        inputs = {"token_ids": token_ids, "segment_ids": 0 * token_ids}
        return inputs | {"padding_mask": tf.sign(token_ids)}, {"category": 0 * token_ids[:, 0]}

    _compare(workspace, "finetune_text.gin", job, model, to_batch, steps=(24, 4, 10, 24))


def language_model(workspace: Workspace) -> None:
    """Likewise for `language_model.gin` with LoRA, on paragraphs, with batches of four."""
    lines = (workspace.data / "text" / "wikitext.txt").read_text().splitlines()
    data = workspace.folder / "paragraphs.jsonl"
    data.write_text("\n".join(json.dumps({"text": line}) for line in lines if line.strip()))
    job = assemble_recipe("language_model.gin", str(data), "LORA_RANK = 8", "GLOBAL_BATCH_SIZE = 4")
    backbone = Pretrained("distilbert/distilgpt2").backbone()
    backbone.enable_lora(8)
    model = keras_hub().models.GPT2CausalLM(backbone, None)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adamw", loss, weighted_metrics=None)

    def to_batch(token_ids: tf.Tensor) -> Any:
        is_real = tf.sign(token_ids)
        return {"token_ids": token_ids, "padding_mask": is_real}, tf.roll(token_ids, -1, 1), is_real

    _compare(workspace, "language_model.gin", job, model, to_batch, steps=(2, 2, 3, 6))


def _compare(
    workspace: Workspace,
    title: str,
    job: Assembly,
    model: keras.Model,
    to_batch: Callable[[tf.Tensor], Any],
    steps: Sequence[int],
) -> None:
    """`steps` are those of each one's turn. A peer's tokens count by its epoch's real share."""
    source, row_format = job.sources.train, row_format_of(job.task)
    assert source and row_format
    segments = storing.tokenize(source, row_format, range(len(source)))
    pieces = [piece for segment in segments for piece in segment.cut(row_format.length)]
    sequences = tf.ragged.constant([next(iter(piece.tokens.values())) for piece in pieces])
    examples = (
        tf.data.Dataset.from_tensor_slices(sequences).shuffle(len(pieces), 0).map(lambda x: x)
    )
    size = job.settings.global_batch_size
    boundaries = np.unique(
        np.quantile(sequences.row_lengths(), np.arange(1, 8) / 8).astype(int) + 1
    )
    peers = {
        "fit, padded to the sequence length": examples.padded_batch(size, [row_format.length]),
        "fit, padded to each batch's longest": examples.padded_batch(size),
        "fit with bucket_by_sequence_length": examples.bucket_by_sequence_length(
            tf.size, boundaries.tolist(), [size] * (len(boundaries) + 1)
        ),
    }
    contenders = {"Lockstep": _lockstep_contender(job, steps[0])}
    for (name, batches), count in zip(peers.items(), steps[1:], strict=True):
        contenders[name] = _fit_contender(model, batches, to_batch, count)
    compare(
        f"{title}, in real tokens", contenders, lockstep_over_others(contenders), workspace.rounds
    )


def _lockstep_contender(job: Assembly, steps: int) -> Contender:
    trainer = job.trainer()
    trainer.train(tf.constant(1))
    lengths = job.training_input.source.lengths  # type: ignore[union-attr]
    size = job.settings.global_batch_size

    def take_turn() -> float:
        assert job.order
        start = int(job.state.step) * size
        indexes = job.order.indexes(tf.range(start, start + steps * size, dtype=tf.int64))
        started = time.perf_counter()
        trainer.train(tf.constant(steps))
        return lengths[indexes.numpy()].sum() / (time.perf_counter() - started)

    return take_turn


def _fit_contender(
    model: keras.Model, batches: tf.data.Dataset, to_batch: Callable[[tf.Tensor], Any], steps: int
) -> Contender:
    all_batches = [batch.numpy() for batch in batches]
    real_share = sum(map(np.count_nonzero, all_batches)) / sum(map(np.size, all_batches))
    remaining = iter(all_batches)

    def take_turn(steps: int = steps) -> float:
        chosen = [next(remaining) for _ in range(steps)]
        spec = tf.TensorSpec([None, None], tf.int32)
        dataset = tf.data.Dataset.from_generator(lambda: chosen, output_signature=spec).repeat()
        started = time.perf_counter()
        model.fit(dataset.map(to_batch), steps_per_epoch=steps, shuffle=False, verbose=0)
        return real_share * sum(map(np.size, chosen)) / (time.perf_counter() - started)

    take_turn(1)
    return take_turn


def large_text(workspace: Workspace) -> None:
    """Trains two steps of LoRA on 200 MB of text and on 2 GB."""
    print("\n## Large text, from an empty cache\n")
    for size in (200e6, 2e9):
        data = _repeated(workspace.data / "text" / "wikitext.txt", size, workspace.folder)
        bindings = binding_flags(["LORA_RANK = 8", "TRAIN_STEPS = 2", "GLOBAL_BATCH_SIZE = 1"])
        flags = [f"--data={data}", f"--model_dir={workspace.empty_path('run')}", "--holdout=0"]
        usage = measure_command("train", "--gin_file=language_model.gin", *flags, *bindings)
        print(f"{size / 1e6:,.0f} MB: {usage}", flush=True)


def _repeated(original: Path, size: float, folder: Path) -> Path:
    text = original.read_text()
    path = folder / "large.txt"
    with open(path, "w") as file:
        for copy in range(int(size / len(text))):
            file.write(text.replace(" = \n", f" {copy} = \n"))  # So that no two are the same.
    return path
