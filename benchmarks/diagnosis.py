"""Gives `diagnose` four jobs with a known bottleneck, and checks the gain of its first advice."""

import json
import math
import shlex
import subprocess
import sys
import time
from typing import Any

import gin
import tensorflow as tf
from PIL import Image

from benchmarks.harness import assemble_recipe, binding_flags
from benchmarks.images import PHOTO_COPIES
from benchmarks.turns import trainer_contender
from benchmarks.workspace import Workspace, lockstep
from data_io.images import decode
from data_io.schema import Example
from tasks.classification import ImageClassification

_RECIPE = "classify_small.gin"
_STORAGE_DELAY_MS = 400
_SECONDS_TO_MEASURE = 20
_LIGHT_MODEL = ["IMAGE_SIZE = 64", "small_net.width = 4", "small_net.depth = 1"]
_HEAVY_MODEL = ["IMAGE_SIZE = 128", "small_net.width = 48", "GLOBAL_BATCH_SIZE = 16"]
_SLOW_TRANSFORM = [
    "import benchmarks.diagnosis",
    "run.task = @Denoised()",
    "Denoised.image_size = %IMAGE_SIZE",
]


@gin.configurable
class Denoised(ImageClassification):
    """A task with a slow transform: a wide blur of the whole image, before it is made small."""

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[object, object]:
        pixels = tf.cast(decode.decode(example["image"]), tf.float32)[None]
        blurred = tf.nn.depthwise_conv2d(pixels, tf.fill([9, 9, 3, 1], 1 / 81), [1] * 4, "SAME")
        return super().preprocess({**example, "image": tf.cast(blurred[0], tf.uint8)}, seed)


def planted(workspace: Workspace) -> None:
    """Prints predicted and real gains. It needs `Workspace.slow_storage_environment`."""
    many_photos = workspace.packed_photos(PHOTO_COPIES)
    slow_photos = workspace.copy_to_slow_storage(many_photos, _STORAGE_DELAY_MS)
    cases = {
        "slow storage": (slow_photos, _LIGHT_MODEL),
        "huge JPEGs": (_write_huge_jpegs(workspace), _LIGHT_MODEL),
        "a slow transform": (workspace.packed_photos(), _LIGHT_MODEL + _SLOW_TRANSFORM),
        "a heavy model": (workspace.packed_photos(), _HEAVY_MODEL),
    }
    print("\n## Planted causes\n")
    for name, (data, bindings) in cases.items():
        started = time.monotonic()
        diagnosis = _diagnose(data, bindings)
        seconds = time.monotonic() - started
        advice = diagnosis["advice"][0]
        before = _measure_training(data, bindings)
        after = _measure_with_advice(workspace, data, bindings, advice)
        (bottleneck,) = (stage["name"] for stage in diagnosis["stages"] if stage["bottleneck"])
        print(
            f"{name}: {diagnosis['verdict']}, slowest stage {bottleneck}, in {seconds:.0f} s. "
            f"{advice['name']}: predicted {advice['gain']:.2f}x, real {after / before:.2f}x "
            f"({diagnosis['examples_per_second']:,.0f} to {advice['examples_per_second']:,.0f} "
            f"predicted, {before:,.0f} to {after:,.0f} real)",
            flush=True,
        )


def _diagnose(data: str, bindings: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "trainer", "diagnose", "--json"]
    command += [f"--gin_file={_RECIPE}", f"--data={data}"]
    command += binding_flags(["DataOptions.holdout = 0", *bindings])
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def _measure_with_advice(
    workspace: Workspace, data: str, bindings: list[str], advice: dict[str, Any]
) -> float:
    if advice["command"]:
        # The repacked data lies beside the original, so that it is on the same storage.
        data = str(workspace.empty_path(f"{data}-advised"))
        arguments = shlex.split(advice["command"])[1:]
        lockstep(*(argument.replace("PACKED", data) for argument in arguments))
    if advice["binding"]:
        bindings = [*bindings, advice["binding"]]
    return _measure_training(data, bindings)


def _measure_training(data: str, bindings: list[str]) -> float:
    """Returns the examples per second of an ordinary trainer, over whole windows of the order."""
    job = assemble_recipe(_RECIPE, data, *bindings)
    trainer = job.trainer()
    batch_size = job.settings.global_batch_size
    steps_per_window = max(1, job.order.window // batch_size)
    rough_rate = trainer_contender(trainer, max(4, steps_per_window), batch_size)()
    windows = math.ceil(_SECONDS_TO_MEASURE * rough_rate / batch_size / steps_per_window)
    return trainer_contender(trainer, windows * steps_per_window, batch_size)()


def _write_huge_jpegs(workspace: Workspace) -> str:
    """Returns a folder of 24 photos of 12 megapixels, in two classes."""
    folder = workspace.folder / "huge"
    for index, photo in enumerate(sorted((workspace.data / "photos").iterdir())[:24]):
        path = folder / str(index % 2) / f"{index}.jpg"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.open(photo).resize((4000, 3000)).save(path, quality=95)
    return str(folder)
