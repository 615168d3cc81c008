"""What a TPU demands of every shipped task, checked on a CPU. tests/isolated has the rest."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from data_io import pipeline
from data_io.base.errors import UserError
from tests import samples
from trainer.cli import config
from trainer.cluster import launcher, strategy
from trainer.engine import steps
from trainer.engine.evaluation.eval_step import eval_step
from trainer.engine.gradients import choose_gradient_method
from trainer.jobs.setup import sources
from trainer.jobs.setup.assembly import assemble
from trainer.jobs.setup.reachability import require_reachable
from trainer.store.checkpoints import Checkpoints

RECIPES = {
    "arrays": "arrays.gin",
    "table": "arrays.gin",
    "shapes": "classify_small.gin",
    "voc": "detect.gin",
    "marked": "segment.gin",
}
SERVER = """
import sys, trainer.cluster.loopback, tensorflow as tf
server = tf.distribute.Server({"worker": [sys.argv[1]]})
trainer.cluster.loopback.confine(sys.argv[1])
server.join()
"""


@pytest.fixture(scope="module")
def server():
    address = f"127.0.0.1:{launcher.free_ports(1)[0]}"
    with subprocess.Popen([sys.executable, "-c", SERVER, address]) as process:
        yield f"grpc://{address}"
        process.kill()


@pytest.fixture(params=samples.only_quick(RECIPES, "shapes"))
def recipe_and_data(request):
    return RECIPES[request.param], request.getfixturevalue(request.param)


def test_input_runs_in_another_process_and_the_step_compiles_in_bfloat16(
    recipe_and_data, tmp_path, lockstep, server
):
    recipe, data = recipe_and_data
    lockstep("pack", input=data, output=tmp_path)
    bindings = {**samples.TINY[recipe], "GLOBAL_BATCH_SIZE": 4, "Settings.precision": "bfloat16"}
    parsed = config.parse([recipe], [f"{name}={value!r}" for name, value in bindings.items()])
    task, settings = parsed.task(), parsed.settings()
    assembly = assemble(
        task,
        sources.open_sources(task, tmp_path, None, settings),
        settings,
        strategy.single_replica(),
    )
    network = assembly.state.network
    assert any(layer.compute_dtype == "bfloat16" for layer in network.layers)

    for plan in (
        assembly.plan(step=3),
        pipeline.Plan(assembly.sources.validation, 4, training=False),
    ):
        plan = dataclasses.replace(plan, is_remote=True)
        dataset = pipeline.finish(task.input_fn(pipeline.ONLY_HOST, plan), plan)
        assert all(spec.shape.is_fully_defined() for spec in tf.nest.flatten(dataset.element_spec))
        graph, batch = dataset._as_serialized_graph().numpy(), next(iter(dataset))
        assert b"PyFunc" not in graph
        with tf.Graph().as_default(), tf.compat.v1.Session(server) as session:
            sent = tf.compat.v1.placeholder(tf.string, [])
            variant = tf.raw_ops.DatasetFromGraph(graph_def=sent)
            rebuilt = tf.data.experimental.from_variant(variant, dataset.element_spec)
            remote = session.run(rebuilt.take(1).get_single_element(), {sent: graph})
        tf.nest.map_structure(np.testing.assert_array_equal, remote, batch)

    @tf.function(jit_compile=True)
    def replica_steps(batch):
        scored = eval_step(task, network, batch)
        method, objectives = choose_gradient_method(task, network, 4), network.objectives
        summands = method.compute_gradients(objectives, batch)
        result = steps.train_step(assembly.state, objectives, lambda: summands, method.summation)
        return tf.nest.flatten(result), scored

    before = [weight.numpy() for weight in network.trainable.values()]
    means, scored = replica_steps(batch)
    assert all(np.isfinite(each).all() for each in means)
    assert all(value.shape[0] == 4 for value in tf.nest.flatten(scored))
    assert not np.array_equal(before[0], next(iter(network.trainable.values())).numpy())


def test_a_whole_run_works_on_a_file_system_that_is_not_posix(recipe_and_data, tmp_path, lockstep):
    recipe, data = recipe_and_data
    root = f"ram://{tmp_path.name}"
    lockstep("pack", input=data, output=f"{root}/data")
    lockstep("train", **samples.tiny_run(recipe, f"{root}/data", f"{root}/run", TRAIN_STEPS=4))
    if recipe == "arrays.gin":  # The rest does not depend on the task.
        lockstep("train", **samples.tiny_run(recipe, f"{root}/data", f"{root}/run", TRAIN_STEPS=20))
        assert Checkpoints(f"{root}/run").steps()[-3:] == [12, 16, 20]
        lockstep("evaluate", model_dir=f"{root}/run")
        lockstep("export", model_dir=f"{root}/run", output=f"{root}/export")
        lockstep(
            "predict", model=f"{root}/export", input=f"{root}/data", output=f"{root}/answers.csv"
        )
    assert tf.io.gfile.exists(f"{root}/run/report.html")


@pytest.mark.parametrize(
    ("data", "advice"), [("arrays", "Pack them first"), ("shapes", "Put it in a bucket")]
)
def test_a_pod_is_told_how_to_get_data_that_it_can_read(request, data, advice):
    path = request.getfixturevalue(data)
    settings = config.parse([], []).settings()
    with pytest.raises(UserError, match=advice):
        require_reachable(samples.opened(path)["train"], settings, path, remote_hosts=True)
