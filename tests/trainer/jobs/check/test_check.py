"""`check` passes what is sound, and names the cause of each planted fault."""

import json
import re

import numpy as np
import pytest
import tensorflow as tf
from tf_keras import layers

import trainer
from tests import samples
from tests.samples import Regress, line_data, sequential
from trainer.jobs.check import tpu
from trainer.jobs.check.rehearsal import CheckFailed, Rehearsal

DATA = line_data(64)


@pytest.mark.long
def test_a_shipped_recipe_passes_every_check(arrays, lockstep):
    flags = {"gin_file": "arrays.gin", "data": arrays, "bindings": samples.TINY["arrays.gin"]}
    found = json.loads(lockstep("check", json=True, **flags).out)["checks"]
    assert {name: one["ok"] for name, one in found.items()} == dict.fromkeys(
        [
            "data",
            "model",
            "loss",
            "gradients",
            "microbatches",
            "replicas",
            "evaluation",
            "resume",
            "export",
            "tpu",
        ],
        True,
    )


def test_data_that_does_not_open_is_a_failed_check(tmp_path, lockstep):
    printed = lockstep("check", gin_file="arrays.gin", data=tmp_path / "absent", status=2)
    assert printed.out.startswith("FAILED   data")


def planted(*middle, **members):
    task = Regress(
        lambda: sequential(
            layers.Dense(4, name="first"), *(make() for make in middle), layers.Dense(2)
        )
    )
    vars(task).update(members)
    return task


@tf.custom_gradient
def with_centred_gradient(x):
    return tf.identity(x), lambda gradient: gradient - tf.reduce_mean(gradient, 0)


def over_the_size(targets, outputs):
    return {"error": (outputs[:, 0] - targets) ** 2 / outputs.shape[0] ** 0.5}


def in_python(example, seed):
    return tf.ensure_shape(tf.numpy_function(np.tanh, [example["x"]], tf.float32), [3]), example[
        "y"
    ]


class SeeksTooFar(Regress):
    def input_fn(self, context, plan):
        rows = tf.data.Dataset.from_tensor_slices((DATA["x"], DATA["y"]))
        return rows.skip(plan.start and plan.start + 1).batch(8)


UNEVEN = {"microbatches", "replicas"}
FAULTS = {
    "size": (lambda: planted(losses=over_the_size), UNEVEN, "a use of the batch's size"),
    "centring": (
        lambda: planted(lambda: layers.Lambda(with_centred_gradient)),
        UNEVEN,
        "a custom gradient that mixes examples",
    ),
    "rounding": (
        lambda: planted(lambda: layers.Lambda(tf.round)),
        {"gradients"},
        "no gradient for first/kernel",
    ),
    "python": (lambda: planted(preprocess=in_python), {"export", "tpu"}, "calls Python"),
    "own input": (SeeksTooFar, {"resume"}, "must start after `plan.start`"),
    "logarithm": (
        lambda: planted(lambda: layers.Lambda(tf.math.log)),
        {"loss", "gradients", "evaluation"},
        "not finite",
    ),
    "monitor": (
        lambda: planted(monitor="acuracy"),
        {"evaluation"},
        "no validation metric 'acuracy'",
    ),
    "text": (
        lambda: planted(lambda: layers.Lambda(lambda x: x + tf.strings.to_number(tf.as_string(x)))),
        {"tpu"},
        "AsString",
    ),
}


@pytest.mark.parametrize("name", samples.only_quick(FAULTS, "size"))
def test_a_planted_fault_fails_its_checks_with_its_cause(name):
    make, expected, cause = FAULTS[name]
    found = trainer.check(
        make, None if name == "own input" else DATA, trainer.Settings(100), tpu=True
    )
    failed = {name: one.detail for name, one in found.checks.items() if one.ok is False}
    assert not found.ok
    assert failed.keys() >= expected if name == "logarithm" else failed.keys() == expected, failed
    assert all(cause.lower() in failed[name].lower() for name in expected), failed


@pytest.mark.long
def test_what_only_a_tpu_would_refuse_fails_no_job_that_is_not_for_one():
    found = trainer.check(FAULTS["text"][0], DATA, trainer.Settings(100))
    assert (found.ok, found.checks["tpu"].ok) == (True, None)
    assert "AsString" in found.checks["tpu"].detail


@pytest.mark.long
def test_rounding_at_a_minimum_is_no_fault():
    def constant(example, seed):
        return example["x"] * 0 + 1, example["y"]

    quick = trainer.Optimization("sgd", 0.1, "constant", 0, momentum=0)
    settings = trainer.Settings(100, optimization=quick, data=trainer.DataOptions(holdout=0))
    task = Regress()
    task.preprocess = constant
    found = trainer.check(task, line_data(8), settings)
    assert found.ok, found.checks


@pytest.mark.parametrize(
    ("gibibytes_an_example", "asked", "answer"),
    [
        (0.1, None, "A microbatch of 48 needs 5,154 MB.* That is the whole batch"),
        (1.2, None, "A microbatch of 12 needs .* use it or 4 chips"),
        (1.2, 16, "MICROBATCH_SIZE 16 does not fit"),
        (17, None, "No microbatch fits"),
    ],
)
def test_the_largest_microbatch_that_a_compiler_fits_on_a_chip_is_found(
    tmp_path, monkeypatch, gibibytes_an_example, asked, answer
):
    def compiled_sizes(step, assembly, size, tpu_type):
        needed = size * gibibytes_an_example
        return {"scratch": int(needed * 2**30)} if needed < 20 else None

    monkeypatch.setattr(tpu, "compiled_sizes", compiled_sizes)
    settings = trainer.Settings(1, global_batch_size=48, microbatch_size=asked)
    rehearsal = Rehearsal(Regress(), DATA, settings, str(tmp_path))
    rehearsal.build()
    try:
        found = tpu.check_memory(rehearsal, "v5e")
    except CheckFailed as failure:
        found = str(failure)
    assert re.match(answer, found)
