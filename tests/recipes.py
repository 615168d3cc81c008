"""Every recipe in small, in a module that a new process can import without splitting its CPU."""

import dataclasses
import os
import signal

import trainer
from tests import gardens
from trainer.cli import config
from trainer.engine import determinism

# Smaller than shipped, with the same kinds of layer and the same optimizers.
RECIPES = {
    "arrays.gin": ("arrays", {}),
    "arrays.gin on a table": ("table", {}),
    "classify_small.gin": ("shapes", {"small_net.stages": 2}),
    "classify_resnet50.gin": ("shapes", {"IMAGE_SIZE": 32, "resnet.depth": 10}),
    "finetune_resnet18.gin": ("shapes", {"IMAGE_SIZE": 32}),
    "detect.gin": ("voc", {"IMAGE_SIZE": 64, "small_net.depth": 1}),
    "finetune_detector.gin": ("voc", {"IMAGE_SIZE": 64}),
    "segment.gin": ("marked", {"IMAGE_SIZE": 32}),
}
EXPERIMENTS = ["resnet_imagenet", "retinanet_resnetfpn_coco"]
MIXING = {f"ImageClassification.{name}": 1.0 for name in ("mixup", "cutmix", "rand_augment")}
# In the ResNet-50 recipe, noise of 1e-7 in the first weights flips a ReLU, and so moves even a
# plain loop by 1e-3. Only its bitwise runs can be compared with ReLU.
SMOOTH = {"resnet.activation": "swish"}
WITHOUT_DOWNLOADS = {name: {"PRETRAINED": None} for name in RECIPES if name.startswith("finetune")}
JOBS = {
    **{
        name: (name.split()[0], data, bindings | WITHOUT_DOWNLOADS.get(name, {}))
        for name, (data, bindings) in RECIPES.items()
    },
    **{
        name: ("garden.gin", None, {"EXPERIMENT": name, "OVERRIDES": gardens.small(name)})
        for name in EXPERIMENTS
    },
}


def parsed(name, **changes):
    recipe, _, bindings = JOBS[name]
    if changes.get("bitwise") and name == "classify_small.gin":
        bindings = bindings | MIXING
    if not changes.get("bitwise") and name == "classify_resnet50.gin":
        bindings = bindings | SMOOTH
    job = config.parse([recipe], [f"{key}={value!r}" for key, value in bindings.items()])
    common = {"global_batch_size": 16, "virtual_batch_size": 8, "eval_every": None}
    return job.task(), dataclasses.replace(job.settings(), **common | changes)


def train(folder, name, data, changes, replicas=None, stop_at=None):
    def stop(event):
        if event.kind == "loop" and event.step == stop_at:
            os.kill(os.getpid(), signal.SIGKILL)

    if changes.get("bitwise"):
        determinism.fix_thread_count()
    trainer.connect(hardware := trainer.Hardware(replicas))  # Making an experiment runs ops.
    task, settings = parsed(name, **changes)
    trainer.train(task, data, folder, settings, hardware=hardware, hooks=[stop])


def train_as_a_worker(index, folder, *arguments):
    train(folder, *arguments)
