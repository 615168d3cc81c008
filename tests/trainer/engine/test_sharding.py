"""A sharded optimizer gives the plain run."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import trainer
from tests import samples
from tests.samples import Regress
from tests.trainer.engine.test_optimizers import OBJECTS
from tests.trainer.engine.test_sharded_checkpoints import DATA, named, uneven_model
from trainer import Group, Optimization, testing
from trainer.cluster.strategy import Hardware, connect
from trainer.jobs.setup.assembly import assemble
from trainer.jobs.setup.sources import open_sources

TWO = Hardware(cpu_replicas=2)


def assembled(library, optimization, **settings):
    task = Regress(lambda: uneven_model(library))
    settings = dataclasses.replace(testing.SMALL, optimization=optimization, **settings)
    return assemble(task, open_sources(task, DATA, None, settings), settings, connect(TWO))


def after_training(library, make_optimization, **settings):
    job = assembled(library, make_optimization(), virtual_batch_size=2, **settings)
    logged = job.trainer().train(tf.constant(5))
    return job.state.values() | {name: logged[name] for name in ("loss", "gradient_norm")}


OPTIMIZERS = {
    "adamw": (tf_keras, lambda: named("adamw", groups=[Group("dense_[13]", 0.5, until=3)])),
    "sgd": (tf_keras, lambda: named("sgd")),
    "lamb": (tf_keras, lambda: named("lamb", groups=[Group("dense_3", 0.1)])),
    "lars": (tf_keras, lambda: named("lars")),
    "keras Lamb": (keras, lambda: Optimization(keras.optimizers.Lamb(0.05))),
    **{
        name: (library, lambda make=make: Optimization(make()))
        for name, (library, make) in OBJECTS.items()
    },
}


@pytest.mark.parametrize("name", samples.only_quick(OPTIMIZERS, "lamb", "keras AdamW"))
def test_slices_with_microbatches_give_the_plain_runs_weights_and_state(name):
    plain = after_training(*OPTIMIZERS[name])
    sharded = after_training(*OPTIMIZERS[name], shard_optimizer=True, microbatch_size=2)
    assert sharded.keys() == plain.keys()
    for key, expected in plain.items():
        np.testing.assert_allclose(sharded[key], expected, rtol=2e-4, atol=2e-6, err_msg=key)


def test_each_replica_holds_only_its_slice_of_state_averages_and_accumulated_gradients():
    shapes = []

    def note(create, **options):
        variable = create(**options)
        shapes.append(tuple(variable.shape))
        return variable

    with tf.variable_creator_scope(note):
        assembled(tf_keras, named("adamw"), shard_optimizer=True, microbatch_size=2).trainer()
    assert shapes.count((4, 5)) == 2  # Each replica's weights.
    assert shapes.count((2, 5)) == 2 * 5  # Their slice, two moments, the average and the gradient.


@pytest.mark.long
def test_an_overflow_in_one_slice_skips_the_update_of_all():
    settings = {"precision": "float16", "microbatch_size": 2}
    plain = after_training(*OPTIMIZERS["sgd"], **settings)
    sharded = after_training(*OPTIMIZERS["sgd"], shard_optimizer=True, **settings)
    assert plain["loss_scale/scale"] < 2**15
    for key, expected in plain.items():
        np.testing.assert_allclose(sharded[key], expected, rtol=1e-2, atol=1e-3, err_msg=key)


class WithMean(keras.optimizers.SGD):
    """Its state says nothing of the mean that it takes over a whole gradient."""

    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient - tf.reduce_mean(gradient), variable, learning_rate)


@pytest.mark.parametrize("optimizer", [keras.optimizers.Adafactor, WithMean])
def test_an_optimizer_that_cannot_be_sliced_is_refused_by_name(optimizer):
    with pytest.raises(trainer.UserError, match=f"{optimizer.__name__} cannot work on slices"):
        assembled(keras, Optimization(optimizer()), shard_optimizer=True)


def test_equal_bits_cannot_be_promised_with_sharding():
    with pytest.raises(trainer.UserError, match=r"drop Settings\.bitwise"):
        trainer.Settings(bitwise=True, shard_optimizer=True)
