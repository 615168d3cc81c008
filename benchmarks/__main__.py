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

HOMES = {
    **dict.fromkeys(("images", "detector"), "images"),
    **dict.fromkeys(("storage", "arrays", "seek", "mixing"), "inputs"),
    **dict.fromkeys(("mlp", "cnn", "limit"), "training"),
    **dict.fromkeys(("large_arrays", "long_run", "scale", "microbatches"), "footprint"),
    **dict.fromkeys(("embedding", "contrastive"), "custom"),
    **dict.fromkeys(("start", "saves"), "starts"),
    **dict.fromkeys(("table_scores", "table_input", "large_table"), "tables"),
    "garden": "garden",
    "planted": "diagnosis",
    "tpu_memory": "tpu",
    "bucket": "bucket",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "names", nargs="*", metavar="NAME", help=f"Of: {', '.join(HOMES)}. By default all."
)
parser.add_argument(
    "--data", type=Path, required=True, help="A folder with photos/, neu/, bccd/ and tables/."
)
parser.add_argument("--torch_python", help="A Python that has PyTorch, OpenCV, DALI and Grain.")
parser.add_argument("--jax_python", help="A Python that has jax[tpu], for tpu_memory.")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--scratch", type=Path, help="Keep the made data here. Needs 25 GB.")
parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
options = parser.parse_args()
if unknown := set(options.names) - set(HOMES):
    parser.error(f"unknown benchmarks: {', '.join(unknown)}")

with tempfile.TemporaryDirectory() as temporary:
    folder = (options.scratch or Path(temporary)).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["LOCKSTEP_CACHE"] = str(folder / "cache")
    space = Workspace(
        folder, options.data, options.rounds, options.torch_python, options.jax_python
    )
    for name in options.names or HOMES:
        if options.here:
            getattr(importlib.import_module(f"benchmarks.{HOMES[name]}"), name)(space)
            continue
        flags = [f"--data={options.data}", f"--rounds={options.rounds}", f"--scratch={folder}"]
        flags += [f"--torch_python={options.torch_python}"] if options.torch_python else []
        flags += [f"--jax_python={options.jax_python}"] if options.jax_python else []
        environment = space.slow_environment() if name in ("storage", "planted") else None
        command = [sys.executable, "-m", "benchmarks", "--here", name, *flags]
        if name in ("tpu_memory", "bucket"):
            command = network.isolated(command)
        subprocess.run(command, env=environment, check=True)
