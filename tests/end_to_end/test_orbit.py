"""Lockstep's runners work under Orbit's own controller, as docs/migrating.md says."""

import orbit
import pytest
import tensorflow as tf

import trainer
from data_io.sources.arrays.source import ArraySource
from tests import samples
from trainer.jobs.setup.assembly import assemble
from trainer.jobs.setup.sources import Sources

DATA = samples.line_data()
SETTINGS = trainer.Settings(8, global_batch_size=8, optimization=trainer.Optimization("adamw", 0.1))


def train_under_orbit(folder, last_step):
    """Goes on from Orbit's checkpoint in `folder`, and returns the last evaluation's metrics."""
    source = ArraySource.from_memory(DATA)
    cluster = trainer.connect(trainer.Hardware())
    assembly = assemble(samples.Regress(), Sources(source, source), SETTINGS, cluster)
    step = assembly.state.step
    checkpoint = tf.train.Checkpoint(variables=list(assembly.state.variables().values()))
    manager = tf.train.CheckpointManager(
        checkpoint, str(folder), max_to_keep=1, step_counter=step, checkpoint_interval=4
    )
    manager.restore_or_initialize()
    evaluations = []
    controller = orbit.Controller(
        strategy=cluster.strategy,
        trainer=assembly.trainer(int(step.numpy())),
        evaluator=assembly.evaluator(),
        global_step=step,
        steps_per_loop=2,
        checkpoint_manager=manager,
        eval_actions=[evaluations.append],
    )
    controller.train_and_evaluate(train_steps=last_step)
    return evaluations[-1]


def test_a_stock_controller_saves_resumes_and_ends_where_locksteps_own_loop_does(tmp_path):
    halfway = train_under_orbit(tmp_path / "orbit", last_step=4)
    resumed = train_under_orbit(tmp_path / "orbit", last_step=8)
    expected = trainer.train(samples.Regress(), DATA, tmp_path / "own", SETTINGS, eval_data=DATA)
    assert resumed["examples"] == 16
    assert resumed["loss"] < halfway["loss"]
    assert resumed["loss"] == pytest.approx(expected.metrics["loss"], rel=1e-6)
