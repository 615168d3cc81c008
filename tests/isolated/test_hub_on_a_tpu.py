"""The recipes that start from the Hub, and with them packing and buckets, on the stand-in TPU."""

import dataclasses

import pytest
import tensorflow as tf

from tests.stand_ins import bridge, tpu
from tests.tasks.hub import presets
from trainer.cluster.strategy import Hardware, connect
from trainer.jobs.setup.assembly import assemble
from trainer.jobs.setup.sources import open_sources


@pytest.mark.long
@pytest.mark.parametrize("recipe", presets.RECIPES)
def test_the_bridge_accepts_a_recipe_and_it_gives_the_results_of_other_replicas(recipe, tmp_path):
    task, settings, data = presets.tiny_job(recipe, tmp_path)

    def assembled(cluster, precision="float32"):
        chosen = dataclasses.replace(settings, precision=precision)
        return assemble(task, open_sources(task, data, None, chosen), chosen, cluster)

    def outcome(parts):
        loss = parts.trainer().train(tf.constant(4))["loss"]
        return loss, parts.evaluator().run().metrics["loss"]

    expected = outcome(assembled(connect(Hardware(cpu_replicas=2))))
    with tpu.replicas_on_cpus():
        assert outcome(assembled(tpu.local_cluster())) == pytest.approx(expected, rel=1e-4)
        parts = assembled(tpu.local_cluster(), "bfloat16")
    assert (
        bridge.tpu_programs(tpu.first_program(lambda: parts.trainer().train(tf.constant(2)))) >= 1
    )
    assert bridge.tpu_programs(tpu.first_program(parts.evaluator().run)) == 1
