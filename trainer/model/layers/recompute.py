"""Gradient checkpointing: keep only each block's inputs, and run it again for its gradient.

A block is a trainable layer that holds other layers. Recomputing one is safe only if it takes all
that needs a gradient as an argument, returns all that the loss needs, and changes no variable. A
trace shows which blocks are safe.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
import tf_keras

from data_io.base.errors import UserError
from data_io.base.internals import with_autograph
from trainer.internals import keras_layers
from trainer.model import graphs
from trainer.model.randomness import seeded_ops

_BATCH_NORMS = (tf_keras.layers.BatchNormalization, keras.layers.BatchNormalization)


@dataclasses.dataclass(frozen=True)
class LayerCall:
    """One traced call of a layer."""

    layer: Any
    ops: Sequence[tf.Operation]  # All that were traced during it.
    arguments: Sequence[tf.Tensor]  # Only the floating-point ones, as for the results.
    results: Sequence[tf.Tensor]


@contextlib.contextmanager
def recording_calls(model: Any) -> Iterator[list[LayerCall]]:
    """Yields a list of the traced calls of the model's blocks and BatchNorms. None recomputes."""
    calls: list[LayerCall] = []

    def recording(layer: Any, call: Callable[..., Any]) -> Callable[..., Any]:
        def call_and_record(*args: Any, **kwargs: Any) -> Any:
            graph = tf.compat.v1.get_default_graph()
            op_count_before = len(graph.get_operations())
            results = call(*args, **kwargs)
            ops = graph.get_operations()[op_count_before:]
            calls.append(LayerCall(layer, ops, _floats((args, kwargs)), _floats(results)))
            return results

        return tf.autograph.experimental.do_not_convert(call_and_record)

    inner_layers = keras_layers.layers_within(model)[1:]
    layers = [
        layer for layer in inner_layers if _is_block(layer) or isinstance(layer, _BATCH_NORMS)
    ]
    original_calls = [getattr(layer.call, "without_recomputation", layer.call) for layer in layers]
    for layer, call in zip(layers, original_calls, strict=True):
        layer.call = recording(layer, with_autograph(call))
    try:
        yield calls
    finally:
        for layer, call in zip(layers, original_calls, strict=True):
            layer.call = call


def unsafe_blocks(
    calls: Sequence[LayerCall], losses: Sequence[tf.Tensor], are_random_ops_seeded: bool
) -> set[int]:
    """The ids of the blocks for which recomputation would change the gradient or a variable."""
    needed_ops = graphs.ancestors(losses)
    # A BatchNorm's updates are safe, because the second pass turns them off.
    norm_ops = {op for call in calls if isinstance(call.layer, _BATCH_NORMS) for op in call.ops}

    def is_unsafe(call: LayerCall) -> bool:
        if call.ops and call.ops[0].graph is not losses[-1].graph:  # It is in a branch or a loop.
            return True
        if any(op not in norm_ops for op, _ in graphs.writes(call.ops)):
            return True
        ops = needed_ops.intersection(call.ops)
        if any(_is_unrepeatable(op, are_random_ops_seeded) for op in ops):
            return True
        return _has_hidden_tensors(call, ops, needed_ops, losses)

    return {id(call.layer) for call in calls if _is_block(call.layer) and is_unsafe(call)}


def _is_unrepeatable(op: tf.Operation, are_random_ops_seeded: bool) -> bool:
    return graphs.is_random(op.type) and not (are_random_ops_seeded and "Stateless" in op.type)


def _has_hidden_tensors(
    call: LayerCall,
    ops: set[tf.Operation],
    needed_ops: set[tf.Operation],
    losses: Sequence[tf.Tensor],
) -> bool:
    """Whether a gradient enters or leaves the block other than by its arguments and results."""
    declared = {tensor.ref() for tensor in (*call.arguments, *call.results)}

    def undeclared(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [tensor for tensor in _floats(tensors) if tensor.ref() not in declared]

    from_outside = [tensor for op in ops for tensor in op.inputs if tensor.op not in ops]
    used_outside = [
        tensor
        for op in ops
        for tensor in op.outputs
        if not ops.issuperset(needed_ops.intersection(tensor.consumers()))
    ]
    adds_a_loss = any(loss.op in ops and loss.ref() not in declared for loss in losses)
    return (
        adds_a_loss
        or bool(undeclared(used_outside))
        or graphs.reads_variables(*undeclared(from_outside))
    )


def recompute_blocks(model: Any, unsafe: Collection[int] = ()) -> None:
    """Makes the model's outermost blocks recompute, other than those whose ids are `unsafe`.

    Raises:
        UserError: If there is no such block.
    """
    blocks = {id(block): block for block in _blocks_to_recompute(model, unsafe)}
    if not blocks:
        raise UserError(
            "recompute needs a model that is made of blocks: layers that hold other layers, use "
            "only their arguments, and add no loss. Group the layers so, or turn recompute off."
        )
    for block in blocks.values():
        _make_recomputing(block)


def _is_block(layer: Any) -> bool:
    return bool(keras_layers.layers_directly_within(layer)) and layer.trainable


def _blocks_to_recompute(parent: Any, unsafe: Collection[int]) -> Iterator[Any]:
    for block in filter(_is_block, keras_layers.layers_directly_within(parent)):
        inner_blocks = list(_blocks_to_recompute(block, unsafe))
        # Recomputing a whole backbone at once would save no memory.
        is_whole_network = inner_blocks and isinstance(block, tf_keras.Model | keras.Model)
        if id(block) in unsafe or is_whole_network:
            yield from inner_blocks
        elif block.trainable_weights:
            yield block


def _make_recomputing(block: Any) -> None:
    original_call = block.call
    parameter_names = list(inspect.signature(original_call).parameters)
    converted_call = with_autograph(original_call)

    def recomputing_call(*args: Any, **kwargs: Any) -> Any:
        context = seeded_ops.current()
        arguments = (args, kwargs)
        if not context or not context.recomputes or not _floats(arguments):
            return converted_call(*args, **kwargs)

        context_before = context.fork()  # So that the second pass draws the same noise.
        masks = _masks(arguments)  # Taken now, since Keras 3's attention removes its inputs' masks.
        # The second pass has no layer around it, from which to learn that it is training.
        is_training_given = "training" in parameter_names[: len(args)]
        training = {} if is_training_given else {"training": keras_layers.is_training(block)}
        first_results: list[Any] = []

        def forward(*float_arguments: tf.Tensor) -> list[tf.Tensor]:
            pass_args, pass_kwargs = _replace_floats(arguments, float_arguments, masks)
            if not first_results:
                with context.without_recomputation():
                    first_results.append(converted_call(*pass_args, **pass_kwargs))
                return _floats(first_results[0])
            with (
                seeded_ops.seeding(context_before.fork()) as second_context,
                second_context.without_recomputation(),
                _without_batch_norm_updates(block),
            ):
                return _floats(block(*pass_args, **(pass_kwargs | training)))

        float_results = tf.nest.flatten(tf.recompute_grad(forward)(*_floats(arguments)))
        results = first_results[0]
        return _replace_floats(results, float_results, _masks(results))

    block.call = tf.autograph.experimental.do_not_convert(recomputing_call)
    block.call.without_recomputation = original_call


@contextlib.contextmanager
def _without_batch_norm_updates(block: Any) -> Iterator[None]:
    """The second pass must not move the running statistics again."""
    updating_methods = []
    for layer in keras_layers.layers_within(block):
        if isinstance(layer, tf_keras.layers.BatchNormalization):
            updating_methods.append((layer, "add_update"))
        elif isinstance(layer, keras.layers.BatchNormalization):
            updating_methods += [(layer.moving_mean, "assign"), (layer.moving_variance, "assign")]
    for owner, method_name in updating_methods:
        setattr(owner, method_name, lambda value: None)
    try:
        yield
    finally:
        for owner, method_name in updating_methods:
            vars(owner).pop(method_name, None)


def _is_float(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and (value.dtype.is_floating or value.dtype.is_complex)


def _floats(structure: Any) -> list[tf.Tensor]:
    return list(filter(_is_float, tf.nest.flatten(structure)))


def _masks(structure: Any) -> list[Any]:
    return [keras_layers.mask_of(tensor) for tensor in _floats(structure)]


def _replace_floats(structure: Any, floats: Sequence[tf.Tensor], masks: Sequence[Any]) -> Any:
    """`structure` with `floats` in place of its floating-point tensors, and Keras masks on them."""
    for tensor, mask in zip(floats, masks, strict=True):
        keras_layers.set_mask(tensor, mask)
    remaining = iter(floats)
    return tf.nest.map_structure(
        lambda value: next(remaining) if _is_float(value) else value, structure
    )
