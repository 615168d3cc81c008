"""Reading from a bucket: TensorFlow's own client, and the tests' stand-in for the server."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import tensorflow as tf

from benchmarks.harness import compare, drain, lockstep_input
from benchmarks.workspace import Workspace, lockstep
from data_io import pipeline
from data_io.order import Order
from data_io.schema import Schema
from data_io.sources.source import InputOptions
from data_io.sources.tfrecord import examples, framing
from data_io.sources.tfrecord.index import Index, Shard
from data_io.sources.tfrecord.source import TFRecordSource
from tests.stand_ins import bucket as stand_in
from tests.stand_ins import pod
from trainer import Settings
from trainer.jobs.setup import pods

PHOTOS, BATCH, DATA = 3000, 60, "gs://b/photos"
SCALE = 64  # ImageNet and the client's block, both this many times smaller.
HOSTS, SHARDS, RECORDS_A_SHARD, RECORD_BYTES = 8, 1024, 1251, 110_000 // SCALE


def bucket(space: Workspace) -> None:
    home = space.fresh("buckets") / "b"
    shutil.copytree(space.photos(PHOTOS // 250), home / "photos")
    size = sum(shard.stat().st_size for shard in home.glob("photos/train-*"))
    with stand_in.serving(home.parent) as server:
        print(f"\n## Bytes fetched by a whole run, over the {size / 1e6:.0f} MB of photos\n")
        for epochs in (1, 3):
            server.reset()
            lockstep(*_training(f"one{epochs}", epochs))
            print(f"one machine, {epochs} epochs: {_traffic(server, size)}", flush=True)
        with pod.running() as hosts:

            def on_pod(delay_ms: int, *bindings: str) -> float:
                shutil.rmtree(home / "pod", ignore_errors=True)
                server.reset(delay_ms=delay_ms)
                command = hosts.command(*_training("pod", 3, *bindings), "--tpu=pod")
                subprocess.run(command, check=True, capture_output=True)
                lines = map(json.loads, (home / "pod/metrics.jsonl").read_text().splitlines())
                return 1 / np.mean([1 / line["examples_per_second"] for line in lines])

            for bindings in ((), ("InputOptions.cache_bytes = 0",)):
                on_pod(0, *bindings)
                print(f"two pod hosts, 3 epochs {bindings}: {_traffic(server, size)}", flush=True)
            _compare_delays("Three epochs on a pod, with its first read", on_pod, space.rounds)

        crops = lockstep_input("classify_resnet50.gin", DATA, f"GLOBAL_BATCH_SIZE = {BATCH}")

        def on_one_machine(delay_ms: int) -> float:
            server.reset(delay_ms=delay_ms)
            return drain(crops, 2 * PHOTOS // BATCH, BATCH, skip=PHOTOS // BATCH)

        _compare_delays("The second and third epoch of input", on_one_machine, space.rounds)
        _scaled_imagenet(server)


def _training(name: str, epochs: int, *bindings: str) -> list[str]:
    small = ["IMAGE_SIZE = 32", "small_net.width = 2", "Settings.precision = 'float32'"]
    run = [f"EPOCHS = {epochs}", f"GLOBAL_BATCH_SIZE = {BATCH}", *small, *bindings]
    flags = [f"--data={DATA}", f"--model_dir=gs://b/{name}", "--holdout=0"]
    return ["train", "--gin_file=classify_small.gin", *flags, *(f"--gin_bindings={b}" for b in run)]


def _traffic(server: stand_in.Bucket, size: int) -> str:
    counts = server.traffic()
    return f"{counts['bytes read'] / size:.2f} times, in {counts['requests']:,} requests"


def _compare_delays(title: str, rate: Callable[[int], float], rounds: int) -> None:
    contenders = {f"{delay} ms a request": partial(rate, delay) for delay in (0, 50)}
    compare(title, contenders, [("50 ms a request", "0 ms a request")], rounds)


def _scaled_imagenet(server: stand_in.Bucket) -> None:
    """Data too large for a pod's hosts to keep. The block can be set only for a new process."""
    (folder := server.local("gs://b/scaled")).mkdir()
    for shard in range(SHARDS):
        (folder / str(shard)).write_bytes(_record() * RECORDS_A_SHARD)
    server.reset()
    block = {"GCS_READ_CACHE_BLOCK_SIZE_MB": str(64 // SCALE)}
    subprocess.run([sys.executable, "-m", __name__], env=os.environ | block, check=True)
    share = SHARDS * RECORDS_A_SHARD * len(_record()) // HOSTS
    print(f"\nOne of {HOSTS} hosts, over its share of a scaled ImageNet: {_traffic(server, share)}")


def _record() -> bytes:
    return framing.frame(examples.serialize({"image": [bytes(RECORD_BYTES)]}))


def _read_one_hosts_epoch() -> None:
    numbers, length = np.arange(RECORDS_A_SHARD), len(_record())
    index = Index(numbers * length, numbers * 0 + length, numbers + 1, numbers[:0], [], [], [], "")
    source = TFRecordSource([Shard(f"gs://b/scaled/{n}", index) for n in range(SHARDS)], Schema())
    options = InputOptions(cache_bytes=0, block_bytes=(64 << 20) // SCALE)
    # The order is that of the full size, so strips and blocks keep their proportion.
    run_bytes = pods.fit_settings(Settings(input=InputOptions(cache_bytes=0)), source).run_bytes
    order = Order.for_records(len(source), 0, RECORD_BYTES * SCALE, run_bytes)
    plan = pipeline.Plan.for_training(
        source, 1, seed=0, order=order, options=options, stop=len(source)
    )
    host = tf.distribute.InputContext(HOSTS, 0, HOSTS)
    for _ in pipeline.read(host, plan):
        pass


if __name__ == "__main__":
    _read_one_hosts_epoch()
