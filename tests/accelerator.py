"""`make test-accelerator`: checks the promises on this machine's GPUs or TPU, and times two jobs.

It prints a table in Markdown. Without an accelerator, it uses replicas on the CPU.
"""

import dataclasses
import glob
import importlib.metadata
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tabulate import tabulate

os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"  # The jobs need the memory, and not this process.

from tests import samples
from tests.jobs import LOCKSTEP
from trainer.cluster.gpus import allocation
from trainer.store.checkpoints import Checkpoints

TOLERANCE = 0.02  # An accelerator rounds the products of float32 to 10 bits or fewer.
SMALL = {
    **{"IMAGE_SIZE": 32, "small_net.stages": 2, "GLOBAL_BATCH_SIZE": 64, "TRAIN_STEPS": 10},
    **{"STEPS_PER_LOOP": 1, "Settings.precision": "float32", "Optimization.optimizer": "sgd"},
}


@dataclasses.dataclass
class Hardware:
    flags: dict
    environment: dict = dataclasses.field(default_factory=dict)

    def start(self, *arguments, **flags):
        line = [*LOCKSTEP, *samples.command_line(*arguments, **flags, **self.flags)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(line, env=os.environ | self.environment, text=True, **pipes)

    def run(self, *arguments, **flags):
        process = self.start(*arguments, **flags)
        printed, _ = process.communicate()
        assert process.returncode == 0, printed.strip().splitlines()[-1]
        return printed


ONE_CPU = Hardware({}, {"CUDA_VISIBLE_DEVICES": ""})


def find_hardware():
    has_tpu_wheel = any(importlib.metadata.distributions(name="tensorflow-tpu"))
    if os.environ.get("TPU") or (
        has_tpu_wheel and glob.glob("/dev/accel*") + glob.glob("/dev/vfio/0")
    ):
        return Hardware({"tpu": os.environ.get("TPU") or "local"})
    return Hardware({} if allocation.visible() else {"cpu_replicas": 2})


class Trials:
    def __init__(self, scratch):
        self.scratch, self.hardware, self.description = scratch, find_hardware(), "unknown"
        self.photos = samples.write_shapes(scratch / "photos")

    def flags(self, name, **bindings):
        folders = {"data": self.photos, "model_dir": self.scratch / name}
        return {"gin_file": "classify_small.gin", "bindings": SMALL | bindings, **folders}

    def difference(self, name, other):
        first, second = (list(samples.losses(self.scratch / x).values()) for x in (name, other))
        difference = np.max(np.abs(np.subtract(first, second)) / np.abs(first))
        assert difference < TOLERANCE, f"the losses differ by {difference:.1e}"
        return f"the losses differ by {difference:.1e}"

    def all_devices_give_the_run_of_one_cpu(self):
        ONE_CPU.run("train", **self.flags("cpu"))
        printed = self.hardware.run("train", **self.flags("all"))
        self.description = re.search("Running on (.*)", printed)[1]
        return self.difference("cpu", "all")

    def microbatches_give_the_same_run(self):
        self.hardware.run("train", **self.flags("microbatches", MICROBATCH_SIZE=8))
        return self.difference("all", "microbatches")

    def a_killed_bitwise_run_resumes_bit_for_bit(self):
        bindings = {"TRAIN_STEPS": 100, "CHECKPOINT_EVERY": 10, "Settings.bitwise": True}
        self.hardware.run("train", **self.flags("whole", **bindings))
        with self.hardware.start("train", **self.flags("killed", **bindings)) as process:
            while process.poll() is None and not Checkpoints(str(self.scratch / "killed")).steps():
                time.sleep(0.01)
            process.kill()
        printed = self.hardware.run("train", **self.flags("killed", **bindings))
        resumed = re.search(r"Resuming after step \d+", printed)
        assert resumed, "it had ended before the kill"
        samples.assert_same_bits(self.scratch / "whole", self.scratch / "killed")
        return resumed[0].lower()

    def an_export_predicts_on_a_cpu_what_was_scored(self):
        run, model, answers = (self.scratch / name for name in ("whole", "model", "answers.jsonl"))
        printed = self.hardware.run("evaluate", model_dir=run, json=True)
        scored = json.loads(re.search(r"(?m)^\{.*", printed)[0])["accuracy"]
        Hardware({}).run("export", model_dir=run, output=model)
        ONE_CPU.run("predict", model=model, input=self.photos, split="validation", output=answers)
        rows = [json.loads(line) for line in answers.read_text().splitlines()]
        served = statistics.mean(Path(row["id"]).parent.name == row["label"] for row in rows)
        assert abs(served - scored) < 1e-6, f"accuracy {served:.3f}, and {scored:.3f} when scored"
        return f"accuracy {served:.3f} in both"

    def speed(self, recipe, **bindings):
        run = self.scratch / recipe
        bindings |= {"TRAIN_STEPS": 5 * bindings["STEPS_PER_LOOP"], "EVAL_EVERY": None}
        self.hardware.run(
            "train", gin_file=recipe, data=self.photos, model_dir=run, bindings=bindings
        )
        lines = samples.logged(run)[1:]  # The first loop is traced and compiled.
        rate = statistics.median(line["examples_per_second"] for line in lines)
        wait = statistics.median(line["input_wait"] for line in lines)
        batch = bindings["GLOBAL_BATCH_SIZE"]
        return f"{rate:,.0f} examples/s in batches of {batch}, {wait:.0%} input wait"

    def speed_of_the_small_classifier(self):
        return self.speed("classify_small.gin", GLOBAL_BATCH_SIZE=64, STEPS_PER_LOOP=10)

    def speed_of_resnet_50(self):
        if "cpu_replicas" in self.hardware.flags:
            return self.speed("classify_resnet50.gin", GLOBAL_BATCH_SIZE=8, STEPS_PER_LOOP=1)
        sizes = {"GLOBAL_BATCH_SIZE": 256, "MICROBATCH_SIZE": "auto"}
        return self.speed("classify_resnet50.gin", STEPS_PER_LOOP=20, **sizes)


def main():
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LOCKSTEP_CACHE"] = f"{scratch}/cache"
        trials = Trials(Path(scratch))
        for trial in (
            trials.all_devices_give_the_run_of_one_cpu,
            trials.microbatches_give_the_same_run,
            trials.a_killed_bitwise_run_resumes_bit_for_bit,
            trials.an_export_predicts_on_a_cpu_what_was_scored,
            trials.speed_of_the_small_classifier,
            trials.speed_of_resnet_50,
        ):
            title = trial.__name__.replace("_", " ").capitalize().replace("cpu", "CPU")
            print(f"{title} ...", file=sys.stderr)
            try:
                rows.append([title, "ok", trial()])
            except Exception as error:
                rows.append([title, "FAILED", " ".join(str(error).split())[:300]])
    gpus = re.sub(r" \(UUID.*", "", allocation.driver_listing()).splitlines()
    version = importlib.metadata.version("lockstep-trainer")
    print(f"Lockstep {version} on {'; '.join([trials.description, *gpus])}\n")
    print(tabulate(rows, ["Trial", "Result", "Detail"], "github"))
    return int(any(row[1] != "ok" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
