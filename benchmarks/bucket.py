"""Measures reads from a bucket, with TensorFlow's own client and the tests' stand-in server."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import tensorflow as tf

from benchmarks.harness import binding_flags, compare, lockstep_input, measure_batches
from benchmarks.workspace import Workspace, lockstep
from data_io import pipeline
from data_io.order import Order
from data_io.schema import Schema
from data_io.sources.options import InputOptions
from data_io.sources.tfrecord import examples, framing
from data_io.sources.tfrecord.index import Index, Shard
from data_io.sources.tfrecord.source import TFRecordSource
from tests.stand_ins import bucket as stand_in
from tests.stand_ins import pod
from trainer import Settings
from trainer.jobs.setup import pods

_PHOTOS = 3000
_BATCH_SIZE = 60
_DATA = "gs://b/photos"

_SCALE = 64  # ImageNet's records and the client's block are both made this many times smaller.
_HOSTS = 8
_SHARDS = 1024
_RECORDS_PER_SHARD = 1251
_RECORD_BYTES = 110_000 // _SCALE


def bucket(workspace: Workspace) -> None:
    """Measures the bytes fetched and the cost of latency, on one machine and on a stand-in pod."""
    home = workspace.empty_path("buckets") / "b"
    shutil.copytree(workspace.packed_photos(_PHOTOS // 250), home / "photos")
    size = sum(shard.stat().st_size for shard in home.glob("photos/train-*"))
    with stand_in.serving(home.parent) as server:
        print(f"\n## Bytes fetched by a whole run, over the {size / 1e6:.0f} MB of photos\n")
        for epochs in (1, 3):
            server.reset()
            lockstep(*_train_arguments(f"one{epochs}", epochs))
            print(f"one machine, {epochs} epochs: {_describe_traffic(server, size)}", flush=True)
        with pod.running() as hosts:

            def on_pod(delay_ms: int, *bindings: str) -> float:
                shutil.rmtree(home / "pod", ignore_errors=True)
                server.reset(delay_ms=delay_ms)
                command = hosts.command(*_train_arguments("pod", 3, *bindings), "--tpu=pod")
                subprocess.run(command, check=True, capture_output=True)
                lines = map(json.loads, (home / "pod/metrics.jsonl").read_text().splitlines())
                return 1 / np.mean([1 / line["examples_per_second"] for line in lines])

            for bindings in ((), ("InputOptions.cache_bytes = 0",)):
                on_pod(0, *bindings)
                traffic = _describe_traffic(server, size)
                print(f"two pod hosts, 3 epochs {bindings}: {traffic}", flush=True)
            _compare_delays("Three epochs on a pod, with its first read", on_pod, workspace.rounds)

        crops = lockstep_input("classify_resnet50.gin", _DATA, f"GLOBAL_BATCH_SIZE = {_BATCH_SIZE}")

        def on_one_machine(delay_ms: int) -> float:
            server.reset(delay_ms=delay_ms)
            return measure_batches(
                crops, 2 * _PHOTOS // _BATCH_SIZE, _BATCH_SIZE, skip=_PHOTOS // _BATCH_SIZE
            )

        _compare_delays("The second and third epoch of input", on_one_machine, workspace.rounds)
        _measure_scaled_imagenet(server)


def _train_arguments(name: str, epochs: int, *bindings: str) -> list[str]:
    small = ["IMAGE_SIZE = 32", "small_net.width = 2", "Settings.precision = 'float32'"]
    length = [f"EPOCHS = {epochs}", f"GLOBAL_BATCH_SIZE = {_BATCH_SIZE}"]
    flags = [f"--data={_DATA}", f"--model_dir=gs://b/{name}", "--holdout=0"]
    return [
        "train",
        "--gin_file=classify_small.gin",
        *flags,
        *binding_flags([*length, *small, *bindings]),
    ]


def _describe_traffic(server: stand_in.Bucket, size: int) -> str:
    counts = server.traffic()
    return f"{counts['bytes read'] / size:.2f} times, in {counts['requests']:,} requests"


def _compare_delays(title: str, rate: Callable[[int], float], rounds: int) -> None:
    contenders = {f"{delay} ms a request": partial(rate, delay) for delay in (0, 50)}
    compare(title, contenders, [("50 ms a request", "0 ms a request")], rounds)


def _measure_scaled_imagenet(server: stand_in.Bucket) -> None:
    """Measures one host's reads of data that is too large for a pod to keep in memory."""
    folder = server.local("gs://b/scaled")
    folder.mkdir()
    for shard in range(_SHARDS):
        (folder / str(shard)).write_bytes(_record() * _RECORDS_PER_SHARD)
    server.reset()
    # The client's block size can be set only for a new process.
    block = {"GCS_READ_CACHE_BLOCK_SIZE_MB": str(64 // _SCALE)}
    subprocess.run([sys.executable, "-m", __name__], env=os.environ | block, check=True)
    host_bytes = _SHARDS * _RECORDS_PER_SHARD * len(_record()) // _HOSTS
    traffic = _describe_traffic(server, host_bytes)
    print(f"\nOne of {_HOSTS} hosts, over its part of a scaled ImageNet: {traffic}")


def _record() -> bytes:
    return framing.frame(examples.serialize({"image": [bytes(_RECORD_BYTES)]}))


def _read_one_hosts_epoch() -> None:
    numbers = np.arange(_RECORDS_PER_SHARD)
    lengths = np.full(_RECORDS_PER_SHARD, len(_record()))
    arrays = {"offsets": numbers * lengths, "lengths": lengths, "numbers": numbers + 1}
    index = Index.from_arrays(arrays, stored_labels=[], label_texts=[], label_counts=[], digest="")
    shards = [Shard(f"gs://b/scaled/{number}", index) for number in range(_SHARDS)]
    source = TFRecordSource(shards, Schema())
    options = InputOptions(cache_bytes=0, block_bytes=(64 << 20) // _SCALE)
    # The order is that of the full size, so strips and blocks keep their proportion.
    run_bytes = pods.fit_settings(Settings(input=InputOptions(cache_bytes=0)), source).run_bytes
    order = Order.for_records(len(source), 0, _RECORD_BYTES * _SCALE, run_bytes)
    plan = pipeline.Plan.for_training(
        source, 1, seed=0, order=order, options=options, stop=len(source)
    )
    host = tf.distribute.InputContext(_HOSTS, 0, _HOSTS)
    for _ in pipeline.read(host, plan):
        pass


if __name__ == "__main__":
    _read_one_hosts_epoch()
