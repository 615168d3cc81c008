"""Runs the benchmarks, each in a process of its own. Leave the machine otherwise idle.

python -m benchmarks --data=../shared/data [--torch_python=PYTHON] [NAME ...]
"""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.workspace import Workspace
from tests.stand_ins import network

# Each benchmark is the function of its name in one of these modules.
_BENCHMARKS_BY_MODULE = {
    "images": ("images", "detector"),
    "inputs": ("storage", "arrays", "seek", "mixing"),
    "training": ("cnn", "limit"),
    "from_keras": ("small_models", "embedding", "two_workers"),
    "commands": ("predict_table", "predict_photos", "commands"),
    "other_crops": ("other_crops",),
    "footprint": ("large_arrays", "long_run", "scale", "microbatches"),
    "pod_scale": (
        *("sharded_optimizer", "large_checkpoint", "many_records"),
        *("eight_workers", "flops", "goodput"),
    ),
    "virtual_batches": ("virtual_batches",),
    "spikes": ("spikes",),
    "custom": ("contrastive",),
    "starts": ("start", "saves"),
    "holdout": ("search_for_ties",),
    "tables": ("table_scores", "table_input", "table_conversion", "large_table"),
    "text": ("text_classifier", "language_model", "large_text"),
    "garden": ("garden",),
    "diagnosis": ("planted",),
    "tpu": ("tpu_memory",),
    "bucket": ("bucket",),
}
_MODULE_OF = {name: module for module, names in _BENCHMARKS_BY_MODULE.items() for name in names}
_NEED_SLOW_STORAGE = ("storage", "planted")
_NEED_NETWORK_ISOLATION = ("tpu_memory", "bucket")


def main() -> None:
    options = _parse_arguments()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.scratch or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        os.environ["LOCKSTEP_CACHE"] = str(folder / "cache")
        workspace = Workspace(
            folder,
            options.data,
            options.rounds,
            options.torch_python,
            options.jax_python,
            options.release,
        )
        for name in options.names or _MODULE_OF:
            if options.here:
                module = importlib.import_module(f"benchmarks.{_MODULE_OF[name]}")
                getattr(module, name)(workspace)
            else:
                _run_in_new_process(name, workspace)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"Any of: {', '.join(_MODULE_OF)}. By default all."
    )
    parser.add_argument(
        "--data", type=Path, required=True, help="A folder with photos/, neu/, bccd/ and tables/."
    )
    parser.add_argument("--torch_python", help="A Python that has PyTorch, OpenCV, DALI and Grain.")
    parser.add_argument("--jax_python", help="A Python that has Keras and jax[tpu].")
    parser.add_argument("--release", help="A checkout of an earlier release, for `start`.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scratch", type=Path, help="Keep the generated data here. Needs 25 GB.")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(_MODULE_OF):
        parser.error(f"unknown benchmarks: {', '.join(unknown)}")
    return options


def _run_in_new_process(name: str, workspace: Workspace) -> None:
    command = [
        *(sys.executable, "-m", "benchmarks", "--here", name),
        f"--data={workspace.data}",
        f"--rounds={workspace.rounds}",
        f"--scratch={workspace.folder}",
    ]
    if workspace.torch_python:
        command.append(f"--torch_python={workspace.torch_python}")
    if workspace.jax_python:
        command.append(f"--jax_python={workspace.jax_python}")
    if workspace.release:
        command.append(f"--release={workspace.release}")
    if name in _NEED_NETWORK_ISOLATION:
        command = network.isolated(command)
    environment = workspace.slow_storage_environment() if name in _NEED_SLOW_STORAGE else None
    subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    main()
