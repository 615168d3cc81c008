"""Trains Model Garden experiments under their own trainer and under Lockstep, on the same data."""

import json

from benchmarks.harness import assemble_recipe, compare, lockstep_over_others, peer_process
from benchmarks.images import PHOTO_COPIES
from benchmarks.turns import trainer_contender
from benchmarks.workspace import Workspace

# Each experiment's backbone, and the number of steps in one turn.
_EXPERIMENTS = {
    "resnet_imagenet": ({"resnet": {"model_id": 10}}, 25),
    "vit_imagenet_pretrain": ({"vit": {"model_name": "vit-ti16"}}, 15),
}
_BATCH_SIZE = 32


def garden(workspace: Workspace) -> None:
    """Compares the two trainers on a small ResNet and a small ViT."""
    train_data = {
        "input_path": f"{workspace.packed_photos(PHOTO_COPIES)}/train*.tfrecord",
        "global_batch_size": _BATCH_SIZE,
        "shuffle_buffer_size": 500,  # It fills during the warm-up, which is not timed.
    }
    for name, (backbone, steps) in _EXPERIMENTS.items():
        overrides = {
            "task": {
                "model": {"num_classes": 10, "input_size": [64, 64, 3], "backbone": backbone},
                "train_data": train_data,
                "validation_data": {"input_path": ""},
            }
        }
        bindings = [f"EXPERIMENT = {name!r}", f"OVERRIDES = {overrides!r}"]
        with peer_process("benchmarks.peer_garden", name, json.dumps(overrides), steps) as peer:
            job = assemble_recipe("garden.gin", None, *bindings)
            contenders = {
                "Lockstep": trainer_contender(job.trainer(), steps, _BATCH_SIZE, warmup=1),
                "Model Garden's trainer": peer("model_garden"),
            }
            compare(name, contenders, lockstep_over_others(contenders), workspace.rounds)
