"""The real runners under a real TPUStrategy."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from tf_keras import layers

from data_io.sources.arrays.source import ArraySource
from tests import samples
from tests.recipes import RECIPES
from tests.stand_ins import bridge, tpu
from tests.trainer.engine import test_losses
from tests.trainer.model.test_any_model import spectral
from trainer import Group, Hardware, Optimization, Settings
from trainer.cli import config
from trainer.cluster.strategy import connect
from trainer.jobs.setup import sources
from trainer.jobs.setup.assembly import assemble

# Microbatches and averages wrap any model alike, so one recipe has each without the other.
CASES = [
    ("arrays.gin", 2, 0.9),
    *(
        pytest.param(*case, marks=pytest.mark.long)
        for case in [
            ("arrays.gin", None, None),
            ("arrays.gin", 2, None),
            ("arrays.gin", None, 0.9),
            ("arrays.gin on a table", None, None),
            ("classify_small.gin", 2, 0.9),
            ("classify_resnet50.gin", 2, None),
            ("finetune_resnet18.gin", None, None),
            ("detect.gin", 2, 0.9),
            ("finetune_detector.gin", None, None),
            ("segment.gin", None, None),
        ]
    ),
]


@pytest.mark.parametrize(("recipe", "microbatch", "decay"), CASES)
def test_each_runner_reaches_a_tpu_program_that_the_bridge_accepts(
    request, recipe, microbatch, decay
):
    data, bindings = RECIPES[recipe]
    bindings = bindings | {
        "GLOBAL_BATCH_SIZE": 8,
        "VIRTUAL_BATCH_SIZE": 2,
        "MICROBATCH_SIZE": microbatch,
        "Optimization.ema_decay": decay,
    }
    lines = [f"{name}={value!r}" for name, value in bindings.items()]
    parsed = config.parse(recipe.split()[:1], lines)
    task, settings = parsed.task(), parsed.settings()
    opened = sources.open_sources(task, request.getfixturevalue(data), None, settings)
    parts = assemble(task, opened, settings, tpu.local_cluster())
    assert any(layer.compute_dtype == "bfloat16" for layer in parts.state.network.layers)

    training = tpu.first_program(lambda: parts.trainer().train(tf.constant(2)))
    assert bridge.tpu_programs(training) >= 1 + bool(microbatch)
    if decay:
        assert bridge.tpu_programs(tpu.first_program(parts.evaluator().run)) == 1  # The swap.
        parts.state.averages.variables.clear()
    assert bridge.tpu_programs(tpu.first_program(parts.evaluator().run)) == 1


def with_batch_norm(cluster, **settings):
    task = samples.Regress(lambda: samples.sequential(layers.BatchNormalization(), layers.Dense(1)))
    source = ArraySource.from_memory(samples.line_data(36))
    options = Optimization("sgd", 0.05, ema_decay=0.9)
    chosen = Settings(5, global_batch_size=8, precision="float32", optimization=options, **settings)
    return assemble(task, sources.Sources(source, source), chosen, cluster)


# Within a replica, across the replicas, summed as integers, and with a sharded optimizer.
VIRTUAL_BATCHES = [
    {"virtual_batch_size": 2},
    {"virtual_batch_size": 4},
    {"virtual_batch_size": 2, "bitwise": True},
    {"virtual_batch_size": 2, "shard_optimizer": True},
]
WITH_SKIPS = {"virtual_batch_size": 2, "skip_steps_over": 5}


@pytest.mark.parametrize(
    "settings", samples.only_quick([*VIRTUAL_BATCHES, WITH_SKIPS], *VIRTUAL_BATCHES[2:]), ids=str
)
def test_the_bridge_accepts_virtual_batches(settings):
    parts = with_batch_norm(tpu.local_cluster(), microbatch_size=2, **settings)
    training = tpu.first_program(lambda: parts.trainer().train(tf.constant(2)))
    assert bridge.tpu_programs(training) >= 2


@pytest.mark.parametrize(
    "settings", samples.only_quick([*VIRTUAL_BATCHES, WITH_SKIPS], *VIRTUAL_BATCHES[2:]), ids=str
)
def test_what_lies_around_the_tpu_programs_gives_the_results_of_other_replicas(settings):
    """The missing kernel is reported before ops are placed, which hides faults of placement."""

    def outcome(cluster):
        parts = with_batch_norm(cluster, microbatch_size=2, **settings)
        loss = parts.trainer().train(tf.constant(5))["loss"]
        scored = parts.evaluator().run().metrics
        values = [variable.numpy() for variable in parts.state.variables().values()]
        return np.concatenate([[loss, scored["loss"], scored["examples"]], *map(np.ravel, values)])

    expected = outcome(connect(Hardware(cpu_replicas=2)))
    with tpu.replicas_on_cpus():
        np.testing.assert_allclose(outcome(tpu.local_cluster()), expected, rtol=1e-5, atol=1e-6)


def custom(kind):
    by_token = test_losses.with_losses(test_losses.by_token)
    return {
        "weighted": (by_token, test_losses.TOKENS, Optimization(keras.optimizers.AdamW)),
        "whole batch": (test_losses.Contrast(), test_losses.TOKENS, Optimization("lamb")),
        "spectral": (samples.Regress(spectral), samples.line_data(36), Optimization("sgd")),
        "in turn": (
            test_losses.rivals(in_turn=True, every=2),
            test_losses.DATA,
            Optimization("sgd", lambda step: 0.1 / (1 + step), groups=[Group("a/", 0.5, until=2)]),
        ),
    }[kind]


@pytest.mark.parametrize("microbatch", [pytest.param(None, marks=pytest.mark.long), 2])
@pytest.mark.parametrize(
    "kind",
    [
        "weighted",
        *(pytest.param(x, marks=pytest.mark.long) for x in ("whole batch", "in turn", "spectral")),
    ],
)
def test_a_customised_step_suits_the_bridge_and_gives_the_results_of_other_replicas(
    kind, microbatch
):
    def parts(cluster):
        task, data, options = custom(kind)
        source, more = ArraySource.from_memory(data), {"microbatch_size": microbatch}
        chosen = Settings(4, global_batch_size=8, precision="float32", optimization=options, **more)
        return assemble(task, sources.Sources(source, source), chosen, cluster)

    def outcome(parts):
        loss = parts.trainer().train(tf.constant(4))["loss"]
        return loss, parts.evaluator().run().metrics["loss"]

    trainer = parts(tpu.local_cluster()).trainer()
    assert bridge.tpu_programs(tpu.first_program(lambda: trainer.train(tf.constant(2)))) >= 1
    expected = outcome(parts(connect(Hardware(cpu_replicas=2))))
    with tpu.replicas_on_cpus():
        assert outcome(parts(tpu.local_cluster())) == pytest.approx(expected, rel=1e-5)


def test_a_tpu_program_of_a_run_without_virtual_batches_merges_statistics_across_its_cores():
    state = with_batch_norm(tpu.local_cluster()).state
    state.network = dataclasses.replace(state.network, virtual_batch_size=None)
    program = tpu.first_program(tf.function(state.synchronize_statistics))
    assert [op.type for op in program.graph.get_operations()].count("CrossReplicaSum") == 2
