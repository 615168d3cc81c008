"""The memory that each recipe's steps need on one v5e chip, by the real TPU compiler."""

from pathlib import Path

from benchmarks.harness import lockstep_parts
from benchmarks.workspace import Workspace
from tests.stand_ins import network
from trainer.jobs.check import tpu


def tpu_memory(space: Workspace) -> None:
    """Each recipe as shipped, in bfloat16, with its whole global batch on the one chip."""
    print("\n## Memory on a v5e chip, in MB\n")
    if not space.jax_python:
        print("Skipped: it needs --jax_python.")
        return
    network.require_isolation()
    recipes = {
        "arrays.gin": space.arrays(1000),
        "classify_small.gin": space.data / "neu",
        "version_1/finetune_resnet18.gin": space.data / "neu",
        "detect.gin": space.data / "bccd",
        "classify_resnet50.gin": _thousand_classes(space),
    }
    for recipe, data in recipes.items():
        parts = lockstep_parts(recipe, str(data), "Settings.precision = 'bfloat16'")
        for name, step in tpu.steps_of(parts).items():
            sizes = tpu.compiled_sizes(step, parts, parts.microbatch, "v5e", space.jax_python)
            shares = ", ".join(f"{part} {size / 1e6:,.1f}" for part, size in sizes.items())
            total = sum(sizes.values()) / 1e6
            print(f"{recipe}, {name} on {parts.microbatch}: {total:,.1f} ({shares})", flush=True)


def _thousand_classes(space: Workspace) -> Path:
    """So that the head is ImageNet's."""
    folder, photo = space.fresh("thousand"), min((space.data / "photos").iterdir())
    for label in range(1000):
        (folder / str(label)).mkdir(parents=True)
        (folder / str(label) / "photo.jpg").symlink_to(photo.resolve())
    return folder
