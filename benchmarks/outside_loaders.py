"""Times one turn of another framework's loader, in that framework's own Python environment.

python outside_loaders.py LOADER FOLDER SIDE BATCH SECONDS
"""

import glob
import math
import os
import random
import sys
import time
from collections.abc import Iterator
from functools import partial

import cv2
import numpy as np

CORES = len(os.sched_getaffinity(0))
AREA = (0.08, 1.0)
ASPECT = 4 / 3
ATTEMPTS = 10


def random_crop(path: str, side: int) -> np.ndarray:
    pixels = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
    height, width, _ = pixels.shape
    for _ in range(ATTEMPTS):
        area = height * width * random.uniform(*AREA)
        aspect = ASPECT ** random.uniform(-1, 1)
        rows = round(math.sqrt(area / aspect))
        columns = round(math.sqrt(area * aspect))
        if rows <= height and columns <= width:
            top = random.randint(0, height - rows)
            left = random.randint(0, width - columns)
            pixels = pixels[top : top + rows, left : left + columns]
            break
    pixels = cv2.resize(pixels, (side, side), interpolation=cv2.INTER_LINEAR)
    return cv2.flip(pixels, 1) if random.random() < 0.5 else pixels


def pytorch(paths: list[str], side: int, batch_size: int) -> Iterator[object]:
    import torch

    class Crops(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return 100 * len(paths)

        def __getitem__(self, index: int) -> np.ndarray:
            return random_crop(paths[index % len(paths)], side)

    return iter(torch.utils.data.DataLoader(Crops(), batch_size, shuffle=True, num_workers=CORES))


def grain(paths: list[str], side: int, batch_size: int) -> Iterator[object]:
    """Runs Grain in threads, since OpenCV releases the GIL."""
    import grain

    crops = grain.MapDataset.source(paths).shuffle(seed=0).repeat()
    batches = crops.map(partial(random_crop, side=side)).batch(batch_size)
    return iter(batches.to_iter_dataset(grain.ReadOptions(CORES, prefetch_buffer_size=2 * CORES)))


def dali(paths: list[str], side: int, batch_size: int) -> Iterator[object]:
    """Runs DALI on the CPU. It decodes only the crop, with the fast inverse DCT."""
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=batch_size, num_threads=CORES, device_id=None)
    def crops() -> object:
        content, _ = fn.readers.file(files=paths, random_shuffle=True)
        crop = fn.decoders.image_random_crop(
            content,
            random_area=AREA,
            random_aspect_ratio=(1 / ASPECT, ASPECT),
            num_attempts=ATTEMPTS,
            use_fast_idct=True,
        )
        sides = side * (1.0 - 2.0 * fn.random.coin_flip())  # A negative size flips as it resizes.
        linear = {"interp_type": types.INTERP_LINEAR, "antialias": False}
        return fn.resize(crop, resize_x=sides, resize_y=side, **linear)

    return iter(crops().run, None)


def _batches_per_second(batches: Iterator[object], seconds: float) -> float:
    started = time.perf_counter()
    count = 0
    while (elapsed := time.perf_counter() - started) < seconds:
        next(batches)
        count += 1
    return count / elapsed


if __name__ == "__main__":
    name, folder = sys.argv[1:3]
    side, batch_size, seconds = map(int, sys.argv[3:])
    cv2.setNumThreads(0)
    loader = {"pytorch": pytorch, "grain": grain, "dali": dali}[name]
    batches = loader(glob.glob(f"{folder}/*/*"), side, batch_size)
    next(batches)
    _batches_per_second(batches, seconds=1)  # Warms up.
    print(batch_size * _batches_per_second(batches, seconds), flush=True)
