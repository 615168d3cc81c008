"""The definition of a step, as a plain loop over virtual batches, and jobs to compare with it."""

import dataclasses
import os
import signal

import numpy as np
import tensorflow as tf
import tf_keras

import trainer
from tests.samples import Regress, line_data
from trainer.engine.input.feeding import on_one_host
from trainer.model.scores import WeightedSum, score_batch
from trainer.model.variables import identity

RATE = 0.02
SGD = trainer.Optimization("sgd", RATE, "constant", warmup=0, momentum=0.0)
DATA = line_data(72)


def by_the_definition(parts, steps, rate=RATE):
    """Trains by plain SGD, with the model called on each virtual batch in turn."""
    network, size = parts.network, parts.settings.global_batch_size
    count = size // parts.settings.virtual_batch_size
    weights = list(network.trainable.values())
    others = [v for name, v in network.variables.items() if name not in network.trainable]

    @tf.function
    def run(batch):
        """Gives an adapter's gradients, or else the loss terms of each example."""
        with network.seeding(batch, training=True, global_batch_size=size):  # For dropout's masks.
            if network.adapter:
                pairs = network.run_adapter_step(batch, training=True).gradients
                gradients = {identity(variable): gradient for gradient, variable in pairs}
                return [tf.convert_to_tensor(gradients[identity(weight)]) for weight in weights]
            outputs = network(batch.features, training=True)
            return [*score_batch(parts.task, batch, outputs).terms.values(), *network.model.losses]

    def mean_of(*terms):
        if isinstance(terms[0], WeightedSum):
            totals, term_weights = zip(*terms, strict=True)
            return tf.math.divide_no_nan(tf.reduce_sum(totals), tf.reduce_sum(term_weights))
        return tf.reduce_mean(terms)

    in_order_of_position = dataclasses.replace(parts.plan(), batch_size=size, layout=None)
    for batch in on_one_host(parts.task, in_order_of_position).take(steps):
        before = [variable.numpy() for variable in others]
        results, after = [], []
        with tf.GradientTape(watch_accessed_variables=not network.adapter) as tape:
            for nth in range(count):
                for variable, value in zip(others, before, strict=True):
                    variable.assign(value)
                results.append(run(tf.nest.map_structure(lambda x, n=nth: x[n::count], batch)))
                after.append([variable.numpy() for variable in others])
            means = list(map(mean_of, *results))
        if network.adapter:
            gradients = [np.mean(each, axis=0) for each in zip(*results, strict=True)]
        else:
            gradients = tape.gradient(means, weights, unconnected_gradients="zero")
        for variable, *values in zip(others, *after, strict=True):
            variable.assign(np.mean(values, axis=0).astype(values[0].dtype))
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.assign_sub(rate * tf.convert_to_tensor(gradient))
        network.step.assign_add(1)
    return {name: variable.numpy() for name, variable in network.variables.items()}


def with_batch_norm_and_dropout(library):
    """BatchNorm over images and over rows, and a tensor whose gradient is a sum of three."""
    layers = library.layers
    inputs = library.Input((3,))
    images = layers.Reshape((3, 3, 2))(layers.Dense(18)(inputs))
    images = layers.BatchNormalization(momentum=0.8)(layers.Conv2D(4, 2, use_bias=False)(images))
    rows = layers.Dropout(0.3)(layers.Flatten()(layers.Activation("softsign")(images)))
    rows = layers.BatchNormalization(momentum=0.8, synchronized=True)(rows)
    return library.Model(inputs, layers.Add()([layers.Dense(1)(rows) for _ in range(3)]))


def as_in_pix2pix(library):
    class Normalized(library.layers.Layer):
        def __init__(self):
            super().__init__()
            self.norm = library.layers.BatchNormalization()

        def call(self, rows):
            return self.norm(rows, training=True)

    model = library.Sequential([library.Input((3,)), Normalized(), library.layers.Dense(1)])
    model.compile(library.optimizers.SGD(RATE), "mse")
    return model


class WithMixUp(Regress):
    def input_fn(self, context, plan):
        def mix(batch):
            share = tf.random.uniform([])
            features, targets = (share * rows + (1 - share) * rows[::-1] for rows in batch[:2])
            return batch._replace(features=features, targets=targets)

        batches = super().input_fn(context, plan)
        return batches.map(mix) if plan.training else batches


def mixing_task():
    return WithMixUp(lambda: with_batch_norm_and_dropout(tf_keras))


def train(folder, settings, replicas=None, killed_at=None, make_task=mixing_task, data=DATA):
    def kill(event):
        if event.kind == "loop" and event.step == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)

    hardware = trainer.Hardware(cpu_replicas=replicas)
    trainer.train(make_task(), data, folder, settings, hardware=hardware, hooks=[kill])


def train_on_one_core(*arguments):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    train(*arguments)


def train_as_a_worker(index, folder, settings, *arguments):
    train(folder, settings, None, None, *arguments)
