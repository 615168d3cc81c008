"""Measures what virtual batches and `Settings.bitwise` add to each recipe's step."""

import tensorflow as tf

from benchmarks.harness import assemble_recipe, compare
from benchmarks.turns import Contender, trainer_contender
from benchmarks.workspace import Workspace
from trainer.engine import determinism
from trainer.engine.input.feeding import on_one_host

# Each recipe's data, its global batch, the steps in a turn, and its other bindings.
_RECIPES = {
    "arrays.gin": ("tables/diamonds.csv", 256, 500, ["OUTPUTS = ['price']"]),
    "classify_small.gin": ("neu", 32, 20, []),
    "classify_resnet50.gin": ("neu", 64, 1, ["IMAGE_SIZE = 96", "VIRTUAL_BATCH_SIZE = 32"]),
    "finetune_resnet18.gin": ("neu", 16, 2, []),
    "detect.gin": ("bccd", 16, 8, []),
    "finetune_detector.gin": ("bccd", 4, 4, []),
    "segment.gin": ("tiles.csv", 8, 3, []),
}


def virtual_batches(workspace: Workspace) -> None:
    determinism.fix_thread_count()
    for recipe, (data, batch_size, steps, bindings) in _RECIPES.items():
        common = [f"GLOBAL_BATCH_SIZE = {batch_size}", *bindings]
        variants = {
            "one batch": [f"VIRTUAL_BATCH_SIZE = {batch_size}"],
            "default": [],
            "bitwise": ["Settings.bitwise = True"],
        }
        contenders = {
            name: steps_in_memory(recipe, str(workspace.data / data), [*common, *changes], steps)
            for name, changes in variants.items()
        }
        ratios = [("one batch", "default"), ("default", "bitwise")]  # Of rates, so these are costs.
        compare(recipe, contenders, ratios, workspace.rounds)


def steps_in_memory(recipe: str, data: str, bindings: list[str], steps: int) -> Contender:
    job = assemble_recipe(recipe, data, *bindings)
    batch = next(iter(on_one_host(job.task, job.plan())))
    trainer = job.trainer(dataset=tf.data.Dataset.from_tensors(batch).repeat())
    return trainer_contender(trainer, steps, job.settings.global_batch_size)
