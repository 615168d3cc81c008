"""A new run's initial weights: the task's own, or those that `init_from` names."""

import functools
import os
from collections.abc import Mapping, Sequence

import numpy as np

from data_io.base.errors import UserError
from data_io.base.optional import with_defaults
from data_io.storage import files
from tasks.base import Task
from tasks.protocols import Starting
from trainer.jobs.setup.model_setup import Initializer
from trainer.model import variables
from trainer.model.layers import adapted_layers
from trainer.model.model_info import FROZEN_WEIGHTS, digest_of_weights
from trainer.model.network import Network
from trainer.store import checkpoints, record
from trainer.store.checkpoints import Checkpoints
from trainer.store.examples import RunExamples
from trainer.store.outputs import object_checkpoints
from trainer.store.record import RunRecord

Weights = dict[str, np.ndarray]


def initializer(task: Task, init_from: str | None) -> Initializer:
    """Returns the function with which `assemble` sets a new run's weights.

    Args:
        task: Without `init_from`, its `initialize` is called.
        init_from: A run, one of its checkpoints, or a `tf.train.Checkpoint` such as Model Garden's.
    """
    return functools.partial(_initialize, task, init_from)


def examples_behind(init_from: str) -> RunExamples | None:
    """The examples that the weights of `init_from` were trained on, if it is a run that knows."""
    folder, _ = _locate(init_from)
    return RunExamples.load(folder)


def _locate(init_from: str) -> tuple[str, str]:
    """Returns the folder of the run that `init_from` names, and which of its checkpoints."""
    return checkpoints.locate(record.resolve_model_dir(init_from))


def _initialize(task: Task, init_from: str | None, network: Network) -> None:
    if init_from is None:
        task.initialize(network.model)
        return
    folder, checkpoint_name = _locate(init_from)
    is_run = files.exists(os.path.join(folder, record.RECORD))
    prefix = None if is_run else object_checkpoints.find(init_from)
    starting = with_defaults(task, Starting)
    if prefix:
        weights = _read_object_checkpoint(prefix, network)
        _require_same_frozen_weights(network, weights, prefix)
        starting.initialize_from_run(network.variables, weights, prefix, same_classes=True)
        return

    weights = _read_run_checkpoint(folder, checkpoint_name)
    origin = RunRecord.load(folder)
    _require_same_frozen_weights(network, weights, init_from, origin.identity.get(FROZEN_WEIGHTS))
    same_classes = origin.schema.classes == task.schema.classes
    if not same_classes:
        weights = _without_output_layers(weights, network, task.schema.classes)
    starting.initialize_from_run(network.variables, weights, init_from, same_classes)
    _restore_vocabularies(network, weights, origin.adapted_layers.get("model", {}))


def _require_same_frozen_weights(
    network: Network, weights: Weights, origin: str, digest_of_left_out: str | None = None
) -> None:
    """Weights that either run keeps out of its checkpoints cannot be loaded, and so must agree."""
    rebuilt = network.rebuilt_variables
    are_same = all(
        np.array_equal(rebuilt[name], weights[name]) for name in rebuilt.keys() & weights
    )
    if digest_of_left_out:
        variables_here = network.variables | rebuilt
        left_out = {name: variables_here[name] for name in variables_here.keys() - weights}
        are_same &= digest_of_left_out in map(digest_of_weights, (rebuilt, left_out))
    if not are_same:
        raise UserError(
            f"{origin} has other frozen weights than this model is built with. Build it from the "
            "same pretrained weights, or from an export of that run."
        )


def _read_object_checkpoint(prefix: str, network: Network) -> Weights:
    values = object_checkpoints.read(prefix, network.model)
    return {
        name: values[variables.identity(variable)]
        for name, variable in (network.variables | network.rebuilt_variables).items()
        if variables.identity(variable) in values
    }


def _read_run_checkpoint(folder: str, checkpoint_name: str) -> Weights:
    if checkpoint_name == "best":
        fix = "Run its training command again, which chooses another as the best."
    else:
        fix = "Name one that it has, or the run's folder for its best."
    return Checkpoints(folder).choose(checkpoint_name, fix).weights()


def _without_output_layers(weights: Weights, network: Network, classes: Sequence[str]) -> Weights:
    """Drops the weights of output layers that have a unit for each of the schema's `classes`.

    They were trained for other classes, and would be loaded just because their shapes fit. Weights
    whose shapes do not fit stay in, for the task to deal with as it does any others.
    """
    output_sizes = {len(classes)}
    if len(classes) == 2:
        output_sizes.add(1)  # Two classes may have a single logit.
    in_output_layers = variables.output_layer_variables(
        network.variables_in_order_of_use, output_sizes
    )
    output_ids = {id(variable) for variable in in_output_layers}
    shape_by_output_name = {
        name: variable.shape
        for name, variable in network.variables.items()
        if id(variable) in output_ids
    }
    return {
        name: values
        for name, values in weights.items()
        if name not in shape_by_output_name or values.shape != shape_by_output_name[name]
    }


def _restore_vocabularies(
    network: Network, weights: Mapping[str, np.ndarray], states: adapted_layers.States
) -> None:
    """Takes the other run's vocabularies, since the rows of its embeddings belong to those."""
    layers = adapted_layers.in_model(network.layers)
    has_resized_embedding = any(
        weights[name].shape[:1] != tuple(variable.shape[:1])
        and weights[name].shape[1:] == tuple(variable.shape[1:])
        for name, variable in network.variables.items()
        if name in weights and variable.shape.rank == 2
    )
    if has_resized_embedding:
        # The model is sized by its vocabulary, and such an embedding starts afresh.
        adapted_layers.restore_if_same_size(layers, states)
    else:
        adapted_layers.restore(layers, states)
