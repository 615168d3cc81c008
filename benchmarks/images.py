"""Measures how fast images become batches of crops, with no model, beside other loaders."""

import ctypes
import io
import itertools
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf
from PIL import Image

from benchmarks import peers
from benchmarks.harness import compare, lockstep_input
from benchmarks.turns import TURN_SECONDS, Contender, calls_per_second, dataset_contender
from benchmarks.workspace import Workspace
from tasks import transforms

SIDE = 224
BATCH_SIZE = 64
PHOTO_COPIES = 12  # That makes 324 MB, which is more than the cache holds.
UNCACHED = "InputOptions.cache_bytes = 0"
_OUTSIDE_LOADERS = {"PyTorch with OpenCV": "pytorch", "DALI": "dali", "Grain with OpenCV": "grain"}


def lockstep_crops(data: str, *bindings: str) -> tf.data.Dataset:
    """Returns the training batches of the ImageNet recipe."""
    batch_size = f"GLOBAL_BATCH_SIZE = {BATCH_SIZE}"
    return lockstep_input("classify_resnet50.gin", data, batch_size, *bindings)


def images(workspace: Workspace) -> None:
    """Compares Lockstep's random crops of JPEGs with those of every other loader."""
    packed = workspace.packed_photos(PHOTO_COPIES)
    shrunk_packs = {
        f"Lockstep, {flags}": workspace.packed_photos(PHOTO_COPIES, *flags.split())
        for flags in ("--max_side=320", "--max_side=320 --decoded")
    }
    packs = {"Lockstep": packed, **shrunk_packs}

    datasets = {name: lockstep_crops(folder, UNCACHED) for name, folder in packs.items()}
    datasets["Model Garden"] = peers.model_garden_input(packed, SIDE, BATCH_SIZE)
    datasets["guide-style tf.data"] = peers.tf_data_input(
        packed, peers.guide_crop(SIDE), BATCH_SIZE
    )
    datasets["tuned tf.data"] = peers.tf_data_input(packed, peers.tuned_crop(SIDE), BATCH_SIZE)
    with mock.patch.dict(os.environ, LOCKSTEP_NATIVE="0"):
        datasets["Lockstep without its kernel"] = lockstep_crops(packed, UNCACHED)

    contenders = {name: dataset_contender(data, BATCH_SIZE) for name, data in datasets.items()}
    if workspace.torch_python:
        for name, loader in _OUTSIDE_LOADERS.items():
            contenders[name] = partial(_measure_outside_loader, workspace, loader)
    contenders["libjpeg-turbo's decoding alone"] = _libjpeg_contender(workspace)

    ratios = [("Lockstep", name) for name in contenders if name not in packs]
    ratios += [(name, "Model Garden") for name in shrunk_packs]
    compare("JPEGs to random 224-pixel crops", contenders, ratios, workspace.rounds)
    for name, folder in packs.items():
        size = sum(shard.stat().st_size for shard in Path(folder).glob("train-*"))
        print(f"  on disk, {name}: {size / 1e6:.1f} MB")


def detector(workspace: Workspace) -> None:
    """Measures the input of `detect.gin`, with and without the cache of decoded images."""
    data = str(workspace.data / "bccd")
    contenders = {}
    for name, bindings in {"uncached": [UNCACHED], "cached": []}.items():
        batches = lockstep_input("detect.gin", data, *bindings)
        contenders[name] = dataset_contender(batches, batch_size=len(next(iter(batches)).tags))
    compare("The detector's input", contenders, [], workspace.rounds)


def _measure_outside_loader(workspace: Workspace, loader: str) -> float:
    script = Path(__file__).with_name("outside_loaders.py")
    arguments = [loader, workspace.loose_photos(PHOTO_COPIES), SIDE, BATCH_SIZE, TURN_SECONDS]
    command = [workspace.torch_python, "-P", script, *map(str, arguments)]
    return float(subprocess.run(command, check=True, capture_output=True, text=True).stdout)


def _libjpeg_contender(workspace: Workspace) -> Contender:
    """Only decodes crops, from memory and on all cores. No loader on libjpeg can be faster."""
    library = workspace.folder / "libjpeg_alone.so"
    source = Path(__file__).with_name("libjpeg_alone.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-ljpeg"], check=True)
    decode = ctypes.CDLL(str(library)).decode
    photos = sorted((workspace.data / "photos").iterdir()) * 4
    calls = [_decode_arguments(photo.read_bytes(), seed) for seed, photo in enumerate(photos)]

    def measure_one_core(core: int) -> float:
        arguments = itertools.cycle(calls)
        return calls_per_second(lambda: decode(*next(arguments)), TURN_SECONDS)

    return lambda: sum(ThreadPoolExecutor(peers.CORES).map(measure_one_core, range(peers.CORES)))


def _decode_arguments(jpeg: bytes, seed: int) -> tuple[bytes, ctypes.c_size_t, bytes, int]:
    """Returns the arguments of libjpeg_alone.c's `decode`, for a crop such as Lockstep makes."""
    width, height = Image.open(io.BytesIO(jpeg)).size
    uniforms = tf.random.stateless_uniform([transforms.CROP_DRAWS], [0, seed])
    size = tf.constant([height, width])
    window = transforms.random_window(size, uniforms, 0.08, 4 / 3, False).numpy()
    short_side = min(window[2:])
    shrink = max((factor for factor in (2, 4, 8) if short_side >= factor * SIDE), default=1)
    scaled_window = (window // shrink).astype(np.uint32).tobytes()
    return jpeg, ctypes.c_size_t(len(jpeg)), scaled_window, shrink
