"""Trading time for memory: keep only each block's inputs, and redo the block for its gradient.

That is right only for a sealed block: one that takes all that needs a gradient as an argument,
gives all that the loss needs as a result, and changes no variable. A trace shows which are.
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
from trainer import internals
from trainer.model import graphs
from trainer.model.randomness import seeded_ops

_NORMS = (tf_keras.layers.BatchNormalization, keras.layers.BatchNormalization)


@dataclasses.dataclass(frozen=True)
class Call:
    layer: Any
    ops: Sequence[tf.Operation]  # All that were traced meanwhile.
    arguments: Sequence[tf.Tensor]
    results: Sequence[tf.Tensor]


@contextlib.contextmanager
def watching(model: Any) -> Iterator[list[Call]]:
    """Notes the traced calls of the model's blocks and norms, without recomputing any."""
    calls: list[Call] = []

    def noting(layer: Any, call: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            graph = tf.compat.v1.get_default_graph()
            before = len(graph.get_operations())
            results = call(*args, **kwargs)
            ops = graph.get_operations()[before:]
            calls.append(Call(layer, ops, _floats((args, kwargs)), _floats(results)))
            return results

        return tf.autograph.experimental.do_not_convert(noted)

    layers = internals.layers_within(model)[1:] if model is not None else []
    watched = [layer for layer in layers if _is_block(layer) or isinstance(layer, _NORMS)]
    originals = [getattr(layer.call, "unrecomputed", layer.call) for layer in watched]
    for layer, call in zip(watched, originals, strict=True):
        layer.call = noting(layer, internals.with_autograph(call))
    try:
        yield calls
    finally:
        for layer, call in zip(watched, originals, strict=True):
            layer.call = call


def unsealed(calls: Sequence[Call], losses: Sequence[tf.Tensor], are_ops_seeded: bool) -> set[int]:
    """The ids of the layers that are not sealed. A legacy run's draws could not be made again."""
    needed, graph = graphs.ancestors(losses), losses[-1].graph
    in_norms = {op for call in calls if isinstance(call.layer, _NORMS) for op in call.ops}

    def is_sealed(call: Call) -> bool:
        inside = needed.intersection(call.ops)
        crossing = {x.ref() for x in (*call.arguments, *call.results)}
        taken = [x for op in inside for x in op.inputs if x.op not in inside]
        given = [
            x
            for op in inside
            for x in op.outputs
            if not inside.issuperset(needed.intersection(x.consumers()))
        ]
        taken, given = (
            [x for x in _floats(some) if x.ref() not in crossing] for some in (taken, given)
        )
        is_unpinned = (
            graphs.is_random(op.type) and (not are_ops_seeded or "Stateless" not in op.type)
            for op in inside
        )
        return not (
            any(op.graph is not graph for op in call.ops[:1])
            or any(op not in in_norms for op, _ in graphs.writes(call.ops))
            or graphs.reads_variables(*taken)
            or any(x.op in inside and x.ref() not in crossing for x in losses)
            or given
            or any(is_unpinned)
        )

    blocks = (call for call in calls if _is_block(call.layer))
    return {id(call.layer) for call in blocks if not is_sealed(call)}


def recompute_blocks(model: Any, unsealed: Collection[int] = ()) -> None:
    if not (blocks := {id(block): block for block in _blocks(model, unsealed)}):
        raise UserError(
            "recompute needs a model that is made of blocks: layers that hold other layers, use "
            "only their arguments, and add no loss. Group the layers so, or turn recompute off."
        )
    for block in blocks.values():
        _recompute(block)


def _is_block(layer: Any) -> bool:
    return bool(internals.layers_directly_within(layer)) and layer.trainable


def _blocks(model: Any, unsealed: Collection[int]) -> Iterator[Any]:
    """The outermost sealed blocks that are not whole networks themselves."""
    for layer in filter(_is_block, internals.layers_directly_within(model)):
        inner = list(_blocks(layer, unsealed))
        if id(layer) in unsealed or (inner and isinstance(layer, tf_keras.Model | keras.Model)):
            yield from inner
        elif layer.trainable_weights:
            yield layer


def _floats(structure: Any) -> list[tf.Tensor]:
    return [x for x in tf.nest.flatten(structure) if _is_float(x)]


def _is_float(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and (value.dtype.is_floating or value.dtype.is_complex)


def _with_floats(structure: Any, floats: Sequence[tf.Tensor], masks: Sequence[Any]) -> Any:
    for one, mask in zip(floats, masks, strict=True):
        internals.set_mask(one, mask)
    new = iter(floats)
    return tf.nest.map_structure(lambda x: next(new) if _is_float(x) else x, structure)


def _masks(structure: Any) -> list[Any]:
    return [internals.mask_of(x) for x in _floats(structure)]


def _recompute(block: Any) -> None:
    call, positional = block.call, list(inspect.signature(block.call).parameters)
    plain = internals.with_autograph(call)

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        pinning, training = seeded_ops.current(), internals.is_training(block)
        if not pinning or not pinning.recomputes or not _floats((args, kwargs)):
            return plain(*args, **kwargs)
        same_draws, results = pinning.fork(), list[Any]()
        masks = _masks((args, kwargs))  # Now, since Keras 3's attention takes them off its inputs.
        # The second pass has no layer around it, from which to learn that it is training.
        told = {} if "training" in positional[: len(args)] else {"training": training}

        def run(*floats: tf.Tensor) -> list[tf.Tensor]:
            own_args, own_kwargs = _with_floats((args, kwargs), floats, masks)
            if not results:
                with pinning.within_a_block():
                    results.append(plain(*own_args, **own_kwargs))
                return _floats(results[0])
            with (
                seeded_ops.pinned(same_draws.fork()) as again,
                again.within_a_block(),
                _held(block),
            ):
                return _floats(block(*own_args, **own_kwargs | told))

        floats = tf.recompute_grad(run)(*_floats((args, kwargs)))
        return _with_floats(results[0], tf.nest.flatten(floats), _masks(results[0]))

    block.call = tf.autograph.experimental.do_not_convert(recomputed)
    block.call.unrecomputed = call


@contextlib.contextmanager
def _held(block: Any) -> Iterator[None]:
    """The second pass must not move BatchNorm's running statistics again."""
    norms = [layer for layer in internals.layers_within(block) if isinstance(layer, _NORMS)]
    movers = [(norm, "add_update") for norm in norms if isinstance(norm, _NORMS[0])]
    for norm in (norm for norm in norms if isinstance(norm, _NORMS[1])):
        movers += [(norm.moving_mean, "assign"), (norm.moving_variance, "assign")]
    for owner, method in movers:
        setattr(owner, method, lambda value: None)
    try:
        yield
    finally:
        for owner, method in movers:
            vars(owner).pop(method, None)
