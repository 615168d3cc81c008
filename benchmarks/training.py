"""Measures whole training steps, with input and normalisation, beside Keras and Model Garden."""

import tensorflow as tf

from benchmarks.harness import assemble_recipe, compare, lockstep_over_others, peer_process
from benchmarks.images import PHOTO_COPIES
from benchmarks.turns import Contender, trainer_contender
from benchmarks.workspace import Workspace
from data_io import pipeline
from trainer.jobs.setup.assembly import Assembly


def cnn(workspace: Workspace) -> None:
    """Compares a small CNN under Lockstep, Keras `fit` and Model Garden's trainer.

    Importing `trainer` has turned oneDNN on, and the peers' process inherits that.
    """
    side = 64
    batch_size = 32
    steps = 300
    bindings = [
        "ImageClassification.backbone = @small_net",
        f"IMAGE_SIZE = {side}",
        f"GLOBAL_BATCH_SIZE = {batch_size}",
        "Optimization.optimizer = 'adamw'",
        "LEARNING_RATE = 0.001",
    ]
    cases = [
        ("more JPEGs than a cache holds", workspace.packed_photos(PHOTO_COPIES), "uncached"),
        ("cached JPEGs", workspace.packed_photos(), "cached"),
    ]
    for title, packed, caching in cases:
        arguments = [packed, side, batch_size, steps, caching]
        with peer_process("benchmarks.peer_trainers", *arguments) as peer:
            job = assemble_recipe("classify_resnet50.gin", packed, *bindings)
            contenders = {
                "Lockstep": _lockstep_contender(job, steps),
                "Keras 3 fit": peer("keras_fit"),
                "Model Garden's trainer": peer("model_garden"),
            }
            ratios = lockstep_over_others(contenders)
            compare(f"A small CNN from {title}", contenders, ratios, workspace.rounds)


def limit(workspace: Workspace) -> None:
    """Compares a compute-bound run with the same steps on one cached batch."""
    bindings = ["resnet.depth = 18", "IMAGE_SIZE = 128", "GLOBAL_BATCH_SIZE = 16"]
    job = assemble_recipe("classify_resnet50.gin", workspace.packed_photos(), *bindings)
    first_batch = next(iter(job.task.input_fn(pipeline.ONLY_HOST, job.plan())))
    cached = tf.data.Dataset.from_tensors(first_batch).repeat()
    contenders = {
        "with input": _lockstep_contender(job, steps=20),
        "cached batch": _lockstep_contender(job, steps=20, dataset=cached),
    }
    ratios = [("with input", "cached batch")]
    compare("A compute-bound run (ResNet-18)", contenders, ratios, workspace.rounds)


def _lockstep_contender(
    job: Assembly, steps: int, dataset: tf.data.Dataset | None = None
) -> Contender:
    return trainer_contender(job.trainer(dataset=dataset), steps, job.settings.global_batch_size)
