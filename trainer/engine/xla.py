"""Deciding whether XLA compiles the forward and backward pass."""

import dataclasses

import tensorflow as tf

from data_io.base.console import say
from data_io.pipeline import Batch, blank_batch
from tasks.base import Task
from trainer.cluster.coordination import Cluster
from trainer.engine.gradients import choose_gradient_method
from trainer.model import graphs
from trainer.model.network import Network
from trainer.settings import Settings
from trainer.store.record import RunRecord


def resolve_auto_for_hardware(
    settings: Settings, cluster: Cluster, stored_run: RunRecord | None
) -> Settings:
    """Leaves 'auto' in the settings only where the model is to decide: on one GPU, as in Keras."""
    if settings.xla != "auto":
        return settings
    earlier_hardware = stored_run and stored_run.microbatch["reason"].get("on")
    if stored_run and earlier_hardware == cluster.description:  # A resume keeps its choice.
        return dataclasses.replace(settings, xla=stored_run.settings["xla"])
    if cluster.device == "GPU" and cluster.replicas == 1 and not settings.bitwise:
        return settings
    return dataclasses.replace(settings, xla=False)


def resolve_for_model(settings: Settings, task: Task, network: Network, spec: Batch) -> Settings:
    """Makes `xla` True or False. Call `resolve_auto_for_hardware` first."""
    if not settings.xla:
        return settings
    # Keras's LSTM and GRU say so where they would use cuDNN.
    refusing = [layer for layer in network.layers if not getattr(layer, "supports_jit", True)]
    if refusing and settings.xla is True:
        say(f"XLA is off, since the layer '{refusing[0].name}' does not support it.")
    compiles = not refusing and (settings.xla is True or _can_compile(task, network, spec))
    return dataclasses.replace(settings, xla=compiles)


def _can_compile(task: Task, network: Network, spec: Batch) -> bool:
    size = network.virtual_batch_size or 2
    method = choose_gradient_method(task, network, size)
    step = tf.function(
        lambda batch: method.compute_gradients(network.objectives, batch), jit_compile=True
    )
    batch = blank_batch(spec, size)
    try:
        step.experimental_get_compiler_ir(batch)("hlo")
    except (ValueError, tf.errors.OpError):
        return False
    # For tf_keras's LSTM, XLA would take a plain loop in place of cuDNN's faster op.
    return not any("Cudnn" in name for name in graphs.op_types(step.get_concrete_function(batch)))
