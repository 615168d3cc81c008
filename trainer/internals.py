"""Every private name of Keras, Orbit, gin and TensorFlow's that the trainer uses.

tests/test_internals.py has a test for each, which fails when an upgrade changes it.
"""

import contextlib
import functools
import re
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import gin
import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.layers.layer import CallContext
from keras.src.random import seed_generator
from tensorflow.python.distribute import distribute_lib, mirrored_strategy
from tensorflow.python.eager import context, def_function
from tensorflow.python.framework import op_callbacks
from tf_keras import optimizers as tf_keras_optimizers
from tf_keras.optimizers import legacy
from tf_keras.src import backend
from tf_keras.src.engine import base_layer_utils, keras_tensor

from data_io.base.internals import skip_autograph
from data_io.base.internals import with_autograph as with_autograph

# These reach a user's code only through `with_autograph`.
skip_autograph(
    "trainer.cluster", "trainer.engine", "trainer.jobs.setup.behaviour", "trainer.model", __name__
)

_KERAS_3_CALL = "current_call_ctx"
_LEGACY_FUNCTIONS = ("gradient_transformers",)
# Attributes that look like an optimizer's settings. `compile` and `load_model` leave some of them.
_BOOKKEEPING = re.compile(r"_?name$|_self_|_hypers_created$")
_EXCLUDED_VARIABLES = "_exclude_from_weight_decay"
_RATE_VARIABLE = re.compile(r"^(state/)?(current_)?learning_rate:0$")
_alone = threading.local()  # Each replica is traced in a thread of its own.
_patches: dict[tuple[Any, str], list[Any]] = {}  # The original, and how many are using the patch.


def layers_within(layer: Any) -> list[Any]:
    """The layer and all below it, in either Keras. Dropout's masks depend on this order."""
    return list(layer._flatten_layers())


def layers_directly_within(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(recursive=False, include_self=False))


def is_training(layer: Any) -> Any:
    """Within its call: what it and the layers below it are told, whether or not it asks."""
    if isinstance(layer, keras.Layer):
        return getattr(layer._get_call_context(), "training", None)
    return base_layer_utils.call_context().training


@contextlib.contextmanager
def in_inference() -> Iterator[None]:
    """Layers of either Keras that are not told otherwise act as within `model.predict`."""
    before, told = global_state.get_global_attribute(_KERAS_3_CALL), CallContext(entry_layer=None)
    told.training = False
    global_state.set_global_attribute(_KERAS_3_CALL, told)
    try:
        with base_layer_utils.call_context().enter(None, None, False, {"training": False}):
            yield
    finally:
        global_state.set_global_attribute(_KERAS_3_CALL, before)


def is_symbolic_in_tf_keras(value: Any) -> bool:
    return isinstance(value, keras_tensor.KerasTensor)


def built_shape(layer: Any) -> list[int | None] | None:
    """The shape of the input that it was built for."""
    shape = getattr(layer, "_build_input_shape", None)
    return None if shape is None else tf.TensorShape(shape).as_list()


def handle_of(resource: Any) -> tf.Tensor | None:
    """The public `resource_handle` would create a resource that has none."""
    return vars(resource).get("_resource_handle_value")


def restart_layer_numbering() -> None:
    """Keras 3's `clear_session` would also leave any strategy's scope that is open."""
    backend.reset_uids()
    global_state.GLOBAL_STATE_TRACKER = threading.local()


def split_cpu_after_start(count: int) -> None:
    """The public call works only before TensorFlow's first op."""
    context.context().set_logical_cpu_devices(count)


def report_to_cluster(error_code: int, message: str) -> None:
    """Makes every other worker's collectives fail with this message."""
    context.context().report_error_to_cluster(error_code, message)


@contextlib.contextmanager
def without_broadcast_of_initial_values(strategy: tf.distribute.Strategy) -> Iterator[None]:
    """That broadcast hangs if the workers' models differ, before they can be compared."""
    local = mirrored_strategy.MirroredExtended._get_variable_creator_initial_value
    with _patched(
        type(strategy.extended),
        local.__name__,
        lambda broadcasting, *args, **kwargs: local(*args, **kwargs),
    ):
        yield


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


def set_mask(tensor: Any, mask: Any) -> None:
    if mask is not None:
        tensor._keras_mask = mask


def handles(variable: Any) -> list[tf.Tensor]:
    """All by which a graph may read it, on any device."""
    variable = getattr(variable, "_variable", variable)  # Under tf_keras's mixed precision.
    packed = getattr(variable, "_packed_var", None)
    own = [part.handle for part in getattr(variable, "values", [variable])]
    return own if packed is None else [*own, packed.packed_handle]


def with_stand_ins(traced: Any, variables: Sequence[Any]) -> list[tf.Variable]:
    """Has a concrete function read new variables in place of these, and returns the new ones."""
    new = [tf.Variable(tf.zeros(x.shape, x.dtype)) for x in variables]
    swaps = {id(h): y.handle for x, y in zip(variables, new, strict=True) for h in handles(x)}
    traced.set_external_captures([swaps.get(id(x), x) for x in traced._captured_inputs])
    return new


def only_read_by(op: tf.Operation) -> list[int] | None:
    """Of a call, a branch or a loop: which inputs are variables that it leaves as they are."""
    if op.type in ("StatefulPartitionedCall", "If", "Case", "While"):
        with contextlib.suppress(ValueError):
            return op.get_attr("_read_only_resource_inputs")
    return None


@contextlib.contextmanager
def watching_ops(swap: Callable[[tf.Operation], Sequence[tf.Tensor] | None]) -> Iterator[None]:
    """Shows `swap` each op that this thread traces. What it returns replaces the op's results."""

    def callback(op_type: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> Any:
        return swap(outputs[0].op) if outputs and tf.is_symbolic_tensor(outputs[0]) else None

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


@contextlib.contextmanager
def _patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """`replacement` gets the original first. Replicas enter and leave this in no nested order."""
    patch = _patches.setdefault((owner, name), [getattr(owner, name), 0])

    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(patch[0], *args, **kwargs)

    setattr(owner, name, property(patched) if isinstance(patch[0], property) else patched)
    patch[1] += 1
    try:
        yield
    finally:
        patch[1] -= 1
        if not patch[1]:
            setattr(owner, name, _patches.pop((owner, name))[0])


@contextlib.contextmanager
def as_the_only_replica(loss_scale: tf.Tensor | None = None) -> Iterator[None]:
    """For another library's step, which may or may not divide its loss by the replicas.

    With a scale, its gradients are scaled while they are taken, so that float16 does not lose them.
    """

    def count(own: property, strategy: tf.distribute.Strategy) -> int:
        return 1 if hasattr(_alone, "scale") else own.__get__(strategy)

    def gradient(own: Any, tape: tf.GradientTape, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            (scale := getattr(_alone, "scale", None)) is None
            or args[1:]
            or kwargs.get("output_gradients") is not None
        ):
            return own(tape, loss, *args, **kwargs)
        starts = tf.nest.map_structure(lambda x: tf.ones_like(x) * tf.cast(scale, x.dtype), loss)
        found = own(tape, loss, *args, **kwargs | {"output_gradients": starts})
        return tf.nest.map_structure(
            lambda x: x if x is None else tf.convert_to_tensor(x) / tf.cast(scale, x.dtype), found
        )

    _alone.scale = loss_scale
    try:
        with (
            _patched(distribute_lib.StrategyBase, "num_replicas_in_sync", count),
            _patched(tf.GradientTape, "gradient", gradient),
        ):
            yield
    finally:
        del _alone.scale


@contextlib.contextmanager
def seeds_from(ask: Callable[[object, Callable[[], Hashable]], tf.Tensor | None]) -> Iterator[None]:
    """Has each generator of Keras 3 and TensorFlow `ask` for its next seed, given its first one."""
    answered: set[int] = set()

    def next_seed(own: Any, generator: Any, ordered: bool = True) -> Any:
        seed = ask(generator, lambda: ("keras", generator._initial_seed))
        return own(generator, ordered) if seed is None else tf.cast(seed, generator.state.dtype)

    def shared_generator(own: Any) -> Any:
        seed = ask(None, lambda: None)
        return own() if seed is None else types.SimpleNamespace(next=lambda ordered: seed)

    def skip(own: Any, generator: tf.random.Generator, delta: Any) -> Any:
        def state() -> Hashable:
            with tf.init_scope():
                return tuple(getattr(generator.state, "values", [generator.state])[0].numpy())

        if (seed := ask(generator, state)) is None:
            return own(generator, delta)
        answered.add(id(generator))
        return tf.cast(tf.concat([seed, seed], 0)[-generator.state.shape[0] :], tf.int64)

    def key(own: Any, generator: tf.random.Generator, key: tf.Tensor) -> tf.Tensor:
        """Within a strategy it would mix the replica's number in."""
        return key if id(generator) in answered else own(generator, key)

    with (
        _patched(tf.random.Generator, "_preprocess_key", key),
        _patched(keras.random.SeedGenerator, "next", next_seed),
        _patched(seed_generator, "global_seed_generator", shared_generator),
        _patched(tf.random.Generator, "skip", skip),
    ):
        yield


def calling_functions_through(through: Callable[..., Any]) -> Any:
    """A context in which `through(call, function, ...)` makes each call of a `tf.function`."""

    def call(own: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        is_loaded = type(function) is not def_function.Function
        return (own if is_loaded else functools.partial(through, own))(function, *args, **kwargs)

    return _patched(def_function.Function, "__call__", call)


@contextlib.contextmanager
def keeping_global_state() -> Iterator[None]:
    """Of TensorFlow and each Keras: their seeds, and the numbers that layers' names have had."""
    eager, tracker = context.context(), global_state.GLOBAL_STATE_TRACKER
    seed, seeds = eager._seed, getattr(eager, "_rng", None)
    layer_seeds = getattr(backend._SEED_GENERATOR, "generator", None)
    numbers, names = dict(backend.PER_GRAPH_OBJECT_NAME_UIDS), set(backend.OBSERVED_NAMES)
    try:
        yield
    finally:
        eager._set_global_seed(seed)
        eager._rng, global_state.GLOBAL_STATE_TRACKER = seeds, tracker
        backend._SEED_GENERATOR.generator = layer_seeds
        backend.PER_GRAPH_OBJECT_NAME_UIDS.update(numbers)
        backend.OBSERVED_NAMES.update(names)


def drop_bessels_correction(norm: Any) -> None:
    """Makes a fused BatchNorm keep the same running variance as a synchronised one."""
    norm._bessels_correction_test_only = False


def is_being_compiled() -> bool:
    """Whether what is being traced is for XLA, as on a TPU."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def has_been_built(optimizer: Any) -> bool:
    return any(vars(optimizer).get(name) for name in ("built", "_built", "_slots"))


def rate_of(optimizer: Any) -> Any:
    """As it was given: a number, a variable, a schedule or a function of nothing."""
    if isinstance(optimizer, legacy.Optimizer):
        return optimizer._hyper["learning_rate"]
    return optimizer._learning_rate


def optimizer_like(pattern: Any, rate: Any) -> Any:
    """A new one with the same settings but for the rate, in the current strategy's scope."""
    twin = object.__new__(type(pattern))  # A schedule may have no config, so it gets a number.
    hyper = {**vars(pattern).get("_hyper", {}), "learning_rate": 0.0}
    vars(twin).update(vars(pattern), _learning_rate=0.0, _hyper=hyper)
    made = type(pattern).from_config({**twin.get_config(), "learning_rate": 0.0, "name": "state"})
    # A config leaves out some settings, such as the names that are exempt from decay.
    for name, value in vars(pattern).items():
        if not _BOOKKEEPING.match(name) and (_is_setting(value) or name in _LEGACY_FUNCTIONS):
            vars(made)[name] = value
    if isinstance(made, keras.Optimizer):
        made._tracker.untrack(made._learning_rate)
        vars(made)["_learning_rate"] = rate
    elif isinstance(made, legacy.Optimizer):
        made.learning_rate = lambda: rate(None)  # Its Nadam takes no schedule.
    else:
        made._learning_rate = made._build_learning_rate(rate)
    return made


def copy_decay_exclusions(compiled: Any, optimizer: Any) -> None:
    """`exclude_from_weight_decay(var_list=...)` holds only for the very variables that it got."""
    compiled = getattr(compiled, "inner_optimizer", compiled)
    if _EXCLUDED_VARIABLES in vars(compiled):
        vars(optimizer)[_EXCLUDED_VARIABLES] = vars(compiled)[_EXCLUDED_VARIABLES]


def excludes_other_variables(optimizer: Any, variables: Sequence[Any]) -> bool:
    """Whether any variable that it excludes from decay is not among these."""
    excluded = set(vars(optimizer).get(_EXCLUDED_VARIABLES) or ())
    if not excluded or not isinstance(optimizer, keras.Optimizer | tf_keras_optimizers.Optimizer):
        return False  # Model Garden's legacy optimizers keep patterns of names there.
    return not excluded <= set(map(optimizer._var_key, variables))


def _is_setting(value: Any) -> bool:
    if isinstance(value, list | tuple | set):
        return bool(value) and all(isinstance(item, str) for item in value)
    return isinstance(value, str | int | float | re.Pattern)


def stop_summing_gradients(optimizer: Any) -> None:
    """Over the replicas. Only some have an argument for that, and some then skip their clipping."""
    for name in ("_all_reduce_sum_gradients", "aggregate_gradients", "gradient_aggregator"):
        if hasattr(optimizer, name):
            vars(optimizer)[name] = list


def build_optimizer(optimizer: Any, variables: list[Any]) -> None:
    """Makes its state now, so that a restore can fill it."""
    if isinstance(optimizer, legacy.Optimizer):
        optimizer._create_all_weights(variables)
    else:
        optimizer.build(variables)


def without_settings(optimizer: Any, variables: Sequence[tf.Variable]) -> list[tf.Variable]:
    """Of its variables, those that are state. It keeps its rate and its betas in variables too."""
    hyper = set(map(id, vars(optimizer).get("_hyper", {}).values()))
    return [x for x in variables if id(x) not in hyper and not _RATE_VARIABLE.search(x.name)]


def drop_iterator(trainer: Any) -> None:
    """Orbit's trainer then starts its dataset again."""
    del trainer._train_iter  # A tf.Module would keep tracking an attribute that is only reset.
    trainer._train_iter = None


def is_trackable(value: object) -> bool:
    """Whether a SavedModel can hold it."""
    return isinstance(value, tf.__internal__.tracking.Trackable)


def gin_configurables(selector: str | None = None) -> dict[str, Any]:
    """By full name: those that `selector` could mean, or all. Each has `name` and `wrapped`."""
    registry = gin.config._REGISTRY
    if selector is None:
        return dict(registry.items())
    return {name: registry[name] for name in registry.matching_selectors(selector)}


def is_gin_constant(name: str) -> bool:
    return bool(gin.config._CONSTANTS.matching_selectors(name))


def gin_arguments_read() -> dict[tuple[str, str, str], Any]:
    """Each value that a call has had, by (scope, full name, argument). Macros are not expanded."""
    calls = gin.config._OPERATIVE_CONFIG
    return {
        (scope, name, argument): value
        for (scope, name), given in calls.items()
        for argument, value in given.items()
    }


@contextlib.contextmanager
def gin_reading_first(
    reader: Callable[[str], Any], can_read: Callable[[str], bool]
) -> Iterator[None]:
    """`gin.config.register_file_reader` would put it after `open`, and for good."""
    readers: list[Any] = gin.config._FILE_READERS
    readers.insert(0, (reader, can_read))
    try:
        yield
    finally:
        readers.remove((reader, can_read))
