"""Asks the real TPU compiler how much memory each recipe's steps need on one v5e chip."""

from pathlib import Path

from benchmarks.harness import assemble_recipe
from benchmarks.workspace import Workspace
from tests.stand_ins import network
from trainer.jobs.check import tpu


def tpu_memory(workspace: Workspace) -> None:
    """Compiles each recipe in bfloat16, with its whole global batch on the one chip."""
    print("\n## Memory on a v5e chip, in MB\n")
    if not workspace.jax_python:
        print("Skipped: it needs --jax_python.")
        return
    network.require_isolation()
    neu = workspace.data / "neu"
    data_and_bindings = {
        "arrays.gin": (workspace.arrays(1000), []),
        "classify_small.gin": (neu, []),
        "finetune_resnet18.gin": (neu, ["IMAGE_SIZE = 128", "timm_resnet.frozen_stages = 2"]),
        "detect.gin": (workspace.data / "bccd", []),
        "classify_resnet50.gin": (_thousand_class_folders(workspace), []),
    }
    for recipe, (data, bindings) in data_and_bindings.items():
        job = assemble_recipe(recipe, str(data), "Settings.precision = 'bfloat16'", *bindings)
        for name, step in tpu.step_functions(job).items():
            sizes = tpu.compiled_sizes(step, job, job.microbatch_size, "v5e", workspace.jax_python)
            details = ", ".join(f"{kind} {size / 1e6:,.1f}" for kind, size in sizes.items())
            total = sum(sizes.values()) / 1e6
            print(
                f"{recipe}, {name} on {job.microbatch_size}: {total:,.1f} ({details})", flush=True
            )


def _thousand_class_folders(workspace: Workspace) -> Path:
    """Returns data with 1,000 classes, so that the model's head has the size of ImageNet's."""
    folder = workspace.empty_path("thousand")
    photo = min((workspace.data / "photos").iterdir())
    for label in range(1000):
        (folder / str(label)).mkdir(parents=True)
        (folder / str(label) / "photo.jpg").symlink_to(photo.resolve())
    return folder
