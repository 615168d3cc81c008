"""Private names for looking into what TensorFlow traces, and for changing it."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.random import seed_generator
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context as eager_context
from tensorflow.python.eager import def_function
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.framework import op_callbacks
from tensorflow.python.ops import gen_math_ops

from trainer.internals.patching import patched

# get_seed(generator, get_initial_seed) returns the next seed, or None to let the generator draw it.
SeedSource = Callable[[object, Callable[[], Hashable]], tf.Tensor | None]
_adapter_step = threading.local()  # Each replica is traced in a thread of its own.
_recorded = threading.local()
_isolation = threading.local()
_FUNCTION_ATTRIBUTES = {
    "PartitionedCall": ["f"],
    "StatefulPartitionedCall": ["f"],
    "If": ["then_branch", "else_branch"],
    "Case": ["branches"],
    "While": ["body", "cond"],
}


def handles(variable: Any) -> list[tf.Tensor]:
    """All the resource handles by which a graph may read the variable, on any device."""
    variable = getattr(variable, "_variable", variable)  # Under tf_keras's mixed precision.
    by_device = [component.handle for component in getattr(variable, "values", [variable])]
    packed = getattr(variable, "_packed_var", None)
    return by_device if packed is None else [*by_device, packed.packed_handle]


def handle_of(resource: Any) -> tf.Tensor | None:
    """Returns the handle, or None if there is none yet. `resource_handle` would create one."""
    return vars(resource).get("_resource_handle_value")


def is_trackable(value: object) -> bool:
    """Whether a SavedModel can hold it."""
    return isinstance(value, tf.__internal__.tracking.Trackable)


def is_being_compiled() -> bool:
    """Whether what is being traced is for XLA, as on a TPU."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def rebind_to_new_variables(traced: Any, variables: Sequence[Any]) -> list[tf.Variable]:
    """Makes a concrete function read new zero-filled variables in place of these. Returns them."""
    new_variables = [tf.Variable(tf.zeros(old.shape, old.dtype)) for old in variables]
    new_handles = {
        id(handle): new.handle
        for old, new in zip(variables, new_variables, strict=True)
        for handle in handles(old)
    }
    captures = [new_handles.get(id(capture), capture) for capture in traced._captured_inputs]
    traced.set_external_captures(captures)
    return new_variables


def read_only_inputs(op: tf.Operation) -> list[int] | None:
    """Returns the indexes of the variables that a call, a branch or a loop does not write."""
    if op.type in ("StatefulPartitionedCall", "If", "Case", "While"):
        with contextlib.suppress(ValueError):
            return op.get_attr("_read_only_resource_inputs")
    return None


def called_graphs(op: tf.Operation) -> list[Any]:
    """The graph of a call, those of a conditional's branches, or a loop's body and condition."""
    attributes = _FUNCTION_ATTRIBUTES.get(op.type.removeprefix("Stateless"), ())
    functions = tf.nest.flatten([op.get_attr(name) for name in attributes])
    return [op.graph._get_function(function.name).graph for function in functions]


@contextlib.contextmanager
def recording_weight_gradients() -> Iterator[list[tuple[Any, Any]]]:
    """Yields a list of the (target, gradients) of each `tape.gradient` for variables."""
    _recorded.gradients = []
    try:
        with patched(tf.GradientTape, "gradient", _gradient):
            yield _recorded.gradients
    finally:
        del _recorded.gradients


@contextlib.contextmanager
def adding_in_order() -> Iterator[None]:
    """Traces each AddN as a chain of additions, also where a tape sums a tensor's gradients.

    AddN starts with whichever input it can overwrite, and that depends on the threads' timing.
    """

    def add_n(original: Any, inputs: Sequence[tf.Tensor], name: str | None = None) -> tf.Tensor:
        if len(inputs) < 3 or inputs[0].dtype == tf.variant:
            return original(inputs, name)
        return functools.reduce(tf.add, inputs)

    with patched(gen_math_ops, "add_n", add_n):
        yield


@contextlib.contextmanager
def watching_ops(replace: Callable[[tf.Operation], Sequence[tf.Tensor] | None]) -> Iterator[None]:
    """Calls `replace` on each op with outputs that this thread traces, to get any new outputs."""

    def callback(op_type: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> Any:
        return replace(outputs[0].op) if outputs and tf.is_symbolic_tensor(outputs[0]) else None

    # Replicas' threads start with one and the same list, and each callback undoes the one before.
    thread_state = eager_context.context()._thread_local_data
    shared_callbacks = thread_state.op_callbacks
    thread_state.op_callbacks = list(shared_callbacks)
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        thread_state.op_callbacks = shared_callbacks


@contextlib.contextmanager
def updating_within_replicas(
    strategy: tf.distribute.Strategy, replace: Callable[[tf.Operation], Sequence[tf.Tensor] | None]
) -> Iterator[None]:
    """Like `watching_ops`, also for an optimizer's updates, so that `replace` may all-reduce.

    A strategy would trace those for one device after another, where no replica can wait for others.
    """

    def update(
        original: Any,
        extended: Any,
        variable: Any,
        function: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
        group: bool = True,
    ) -> Any:
        def watched_update(*args: Any) -> None:
            with watching_ops(replace):
                function(variable, *args, **(kwargs or {}))

        if variable.aggregation != tf.VariableAggregation.NONE:  # Such as the count of iterations.
            return original(extended, variable, function, args, kwargs, group)
        if tf.distribute.in_cross_replica_context():
            extended.call_for_each_replica(watched_update, args)
        else:
            function(variable, *args, **(kwargs or {}))
        return []

    with watching_ops(replace), patched(type(strategy.extended), "update", update):
        yield


@contextlib.contextmanager
def recording_calls() -> Iterator[list[Any]]:
    """Yields a list that gains each concrete function as it is first run."""
    functions: list[Any] = []

    def call(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly() and function not in functions:
            functions.append(function)
        return original(function, *args, **kwargs)

    with patched(concrete_function.ConcreteFunction, "_call_flat", call):
        yield functions


def calling_functions_through(
    wrapper: Callable[..., Any],
) -> contextlib.AbstractContextManager[None]:
    """Routes each call of a `tf.function` through `wrapper(original_call, function, ...)`.

    A function that was loaded from a SavedModel is called as usual.
    """

    def call(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        is_from_saved_model = type(function) is not def_function.Function
        caller = original if is_from_saved_model else functools.partial(wrapper, original)
        return caller(function, *args, **kwargs)

    return patched(def_function.Function, "__call__", call)


@contextlib.contextmanager
def seeds_from(get_seed: SeedSource) -> Iterator[None]:
    """Makes the seed generators of Keras 3 and TensorFlow take their seeds from `get_seed`."""
    seeded_generator_ids: set[int] = set()

    def next_keras_seed(original: Any, generator: Any, ordered: bool = True) -> Any:
        seed = get_seed(generator, lambda: ("keras", generator._initial_seed))
        if seed is None:
            return original(generator, ordered)
        return tf.cast(seed, generator.state.dtype)

    def global_keras_generator(original: Any) -> Any:
        seed = get_seed(None, lambda: None)
        return original() if seed is None else types.SimpleNamespace(next=lambda ordered: seed)

    def next_tf_state(original: Any, generator: tf.random.Generator, delta: Any) -> Any:
        def initial_state() -> Hashable:
            with tf.init_scope():
                return tuple(getattr(generator.state, "values", [generator.state])[0].numpy())

        seed = get_seed(generator, initial_state)
        if seed is None:
            return original(generator, delta)
        seeded_generator_ids.add(id(generator))
        state_size = generator.state.shape[0]  # 3 for Philox. The seed's two words are repeated.
        return tf.cast(tf.concat([seed, seed], 0)[-state_size:], tf.int64)

    def tf_key(original: Any, generator: tf.random.Generator, key: tf.Tensor) -> tf.Tensor:
        """Within a strategy, the original would mix the replica's number into the key."""
        return key if id(generator) in seeded_generator_ids else original(generator, key)

    with (
        patched(tf.random.Generator, "_preprocess_key", tf_key),
        patched(keras.random.SeedGenerator, "next", next_keras_seed),
        patched(seed_generator, "global_seed_generator", global_keras_generator),
        patched(tf.random.Generator, "skip", next_tf_state),
    ):
        yield


@contextlib.contextmanager
def as_the_only_replica(loss_scale: tf.Tensor | None = None) -> Iterator[None]:
    """Makes `num_replicas_in_sync` read 1 in this thread, for the length of the block.

    Some libraries' steps divide their loss by that number and some do not. This makes all alike.
    With a `loss_scale`, gradients are also scaled while they are taken, so that float16 keeps them.
    """
    _adapter_step.is_active = True
    _adapter_step.loss_scale = loss_scale
    try:
        with (
            patched(distribute_lib.StrategyBase, "num_replicas_in_sync", _replica_count),
            patched(tf.GradientTape, "gradient", _gradient),
        ):
            yield
    finally:
        _adapter_step.is_active = False
        _adapter_step.loss_scale = None


def _replica_count(original: property, strategy: tf.distribute.Strategy) -> int:
    is_alone = getattr(_adapter_step, "is_active", False) or _is_isolated()
    return 1 if is_alone else original.__get__(strategy)


@contextlib.contextmanager
def isolating_replica(is_isolated: bool) -> Iterator[None]:
    """Sets whether this thread's replica acts as if it were the only one, in collectives too."""

    def all_reduce(original: Any, context: Any, reduce_op: Any, value: Any, **options: Any) -> Any:
        return value if _is_isolated() else original(context, reduce_op, value, **options)

    def all_gather(original: Any, context: Any, value: Any, axis: int, **options: Any) -> Any:
        return value if _is_isolated() else original(context, value, axis, **options)

    def replica_id(original: property, context: Any) -> tf.Tensor:
        return tf.constant(0) if _is_isolated() else original.__get__(context)

    replica_context = tf.distribute.get_replica_context()
    if replica_context is None or not tf.distribute.has_strategy():
        yield
        return
    context_class = type(replica_context)
    was_isolated = _is_isolated()
    _isolation.is_isolated = is_isolated
    try:
        with (
            patched(context_class, "all_reduce", all_reduce),
            patched(context_class, "all_gather", all_gather),
            patched(context_class, "replica_id_in_sync_group", replica_id),
            patched(distribute_lib.StrategyBase, "num_replicas_in_sync", _replica_count),
        ):
            yield
    finally:
        _isolation.is_isolated = was_isolated


def _is_isolated() -> bool:
    return getattr(_isolation, "is_isolated", False)


def _gradient(
    original: Any, tape: tf.GradientTape, target: Any, sources: Any, *args: Any, **kwargs: Any
) -> Any:
    """Stands in for `GradientTape.gradient`, and so has the same names for its parameters."""
    gradients = _gradient_with_loss_scale(original, tape, target, sources, *args, **kwargs)
    is_for_weights = not any(isinstance(source, tf.Tensor) for source in tf.nest.flatten(sources))
    if is_for_weights and hasattr(_recorded, "gradients"):
        _recorded.gradients.append((target, gradients))
    return gradients


def _gradient_with_loss_scale(
    original: Any,
    tape: tf.GradientTape,
    target: Any,
    sources: Any,
    output_gradients: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    scale = getattr(_adapter_step, "loss_scale", None)
    if scale is None or output_gradients is not None:
        return original(tape, target, sources, output_gradients, *args, **kwargs)

    def filled_with_scale(tensor: tf.Tensor) -> tf.Tensor:
        return tf.ones_like(tensor) * tf.cast(scale, tensor.dtype)

    def unscaled(gradient: tf.Tensor | None) -> tf.Tensor | None:
        if gradient is None:
            return None
        return tf.convert_to_tensor(gradient) / tf.cast(scale, gradient.dtype)

    scales = tf.nest.map_structure(filled_with_scale, target)
    return tf.nest.map_structure(unscaled, original(tape, target, sources, scales, *args, **kwargs))
