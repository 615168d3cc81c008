"""Saves a large run and restores it, and prints the memory that each takes beyond the variables.

python -m benchmarks.checkpoint_memory DATA FOLDER
"""

import os
import sys

import trainer  # noqa: F401  # It sets TensorFlow's environment.

# isort: split
from benchmarks import pod_scale
from benchmarks.commands import measure_call
from benchmarks.harness import assemble_recipe
from trainer.engine.run_log import RunLog
from trainer.engine.saving import Saver
from trainer.store import checkpoints
from trainer.store.progress import Progress


def main(data: str, folder: str) -> None:
    model = [f"import {pod_scale.__name__}", "run.task = @Mlp()", "Mlp.width = 18300"]
    job = assemble_recipe(
        "base.gin", data, *model, "TRAIN_STEPS = 1", "RecordFields.images = False"
    )
    store = checkpoints.Checkpoints(folder)
    saver = Saver(job.state, folder, 1, job.cluster, job.probe, RunLog())

    def save() -> None:
        with saver.finishing():
            saver.save(Progress(1))

    def restore() -> None:
        checkpoints.assign_exactly(job.state.variables(), store.read(1).values, folder)

    for name, work in {"save": save, "restore": restore}.items():
        seconds, megabytes = measure_call(work)
        print(f"{name}: {seconds:.0f} s, {megabytes:,.0f} MB gained")
    sizes = [entry.stat().st_size for entry in os.scandir(store.folder) if ".data-" in entry.name]
    print(f"It has {sum(sizes) / 1e6:,.0f} MB in {len(sizes)} pieces.")


if __name__ == "__main__":
    main(*sys.argv[1:])
