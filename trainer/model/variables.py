"""Finds and names every variable that a step reads, whether or not the model lists it."""

import collections
import contextlib
import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
import tf_keras

from data_io.base.errors import UserError, abridged
from trainer.internals import tf_tracing
from trainer.model.graphs import Traced

# The prefixes of the names of variables that the model does not list.
UNLISTED = "unlisted/"  # Made by `build_model`.
OUTSIDE = "outside/"  # Made before it, and so outside the strategy.


def unwrapped(variable: Any) -> tf.Variable:
    """The `tf.Variable` within a variable of Keras 3. Any other is returned as it is."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def is_variable(weight: Any) -> bool:
    """Whether a Keras weight is a variable. tf_keras lists lookup tables among the weights too."""
    return isinstance(unwrapped(weight), tf.Variable)


def identity(variable: Any) -> int:
    """A key that is the same for a variable and for any wrapper around it."""
    return id(tf_tracing.handles(unwrapped(variable))[0] if is_variable(variable) else variable)


def identities(variables: Iterable[Any]) -> set[int]:
    return {identity(variable) for variable in variables}


def by_name(variables: Iterable[Any], prefix: str = "") -> dict[str, tf.Variable]:
    """Names variables in a way that is the same in every process. A repeated name gets a number."""
    named = {}
    repeats: collections.Counter[str] = collections.Counter()
    for variable in filter(is_variable, variables):
        is_keras_3 = isinstance(variable, keras.Variable)
        name = prefix + (variable.path if is_keras_3 else variable.name.removesuffix(":0"))
        unique_name = f"{name}~{repeats[name]}" if repeats[name] else name
        named[unique_name] = unwrapped(variable)
        repeats[name] += 1
    return named


def names_of(named: Mapping[str, tf.Variable], wanted: Iterable[Any]) -> list[str]:
    """The names of the `wanted` variables, in the order of `named`."""
    wanted_identities = identities(wanted)
    return [name for name, variable in named.items() if identity(variable) in wanted_identities]


@contextlib.contextmanager
def recording_creations() -> Iterator[list[tf.Variable]]:
    """Yields a list, to which each variable that is created within the block is appended."""
    created: list[tf.Variable] = []

    def create_and_record(create: Any, **options: Any) -> tf.Variable:
        variable = create(**options)
        created.append(variable)
        return variable

    with tf.variable_creator_scope(create_and_record):
        yield created


@contextlib.contextmanager
def recording_colocations() -> Iterator[dict[int, int]]:
    """Yields the `identity` of each new variable's primary, by its own.

    An optimizer colocates each of its slots with the weight that the slot belongs to.
    """
    primaries: dict[int, int] = {}

    def create_and_record(create: Any, **options: Any) -> tf.Variable:
        variable = create(**options)
        if (primary := options.get("colocate_with")) is not None:
            primaries[identity(variable)] = identity(primary)
        return variable

    with tf.variable_creator_scope(create_and_record):
        yield primaries


def in_order_of_creation(
    named: Mapping[str, tf.Variable], created: Sequence[tf.Variable]
) -> dict[str, tf.Variable]:
    """Sorts `named`. Unlike a layer's own lists, this order does not depend on what is frozen."""
    indexes = {identity(variable): index for index, variable in enumerate(created)}
    names = sorted(named, key=lambda name: indexes.get(identity(named[name]), -1))
    return {name: named[name] for name in names}


def in_order_of_use(traced: Traced, candidates: Iterable[tf.Variable]) -> list[tf.Variable]:
    """The candidates that `traced` reads. Of two that share a handle, the first stands for both."""
    owner_of_handle: dict[int, tf.Variable] = {}
    for variable in candidates:
        for handle in tf_tracing.handles(variable):
            owner_of_handle.setdefault(id(handle), variable)
    used = {}
    for handle in traced.captured_inputs:
        if id(handle) in owner_of_handle:
            variable = owner_of_handle[id(handle)]
            used[id(variable)] = variable
    return list(used.values())


def unlisted_variables(
    traced: Traced, listed: Sequence[tf.Variable], created: Sequence[tf.Variable]
) -> dict[str, tf.Variable]:
    """By name, the variables that `traced` reads and that are not `listed`."""
    listed_ids = set(map(id, listed))
    used = in_order_of_use(traced, [*listed, *created, *traced.variables])
    unlisted = [variable for variable in used if id(variable) not in listed_ids]

    unlisted_ids = set(map(id, unlisted))
    named = by_name((variable for variable in created if id(variable) in unlisted_ids), UNLISTED)
    # The names of layers that were made elsewhere depend on all that the process did before.
    created_ids = set(map(id, created))
    outside = [variable for variable in unlisted if id(variable) not in created_ids]
    return named | {f"{OUTSIDE}{index}": variable for index, variable in enumerate(outside)}


def require_fixed_shapes(named: Mapping[str, tf.Variable]) -> None:
    varying = [name for name, variable in named.items() if not variable.shape.is_fully_defined()]
    if varying:
        raise UserError(
            f"A checkpoint needs variables of a fixed shape, unlike {abridged(varying, 5)}. "
            "Leave None out of their `shape`."
        )


def keras_owners(variables: Iterable[tf.Variable]) -> list[Any]:
    """The tf_keras layers and Keras 3 variables that hold any of these, anywhere in the process."""
    wanted = identities(variables)
    if not wanted:
        return []
    owners = []
    for candidate in gc.get_objects():
        if not issubclass(type(candidate), tf_keras.layers.Layer | keras.Variable):
            continue
        with contextlib.suppress(ValueError, AttributeError, TypeError):  # It was never built.
            if wanted & identities(_weights_of(candidate)):
                owners.append(candidate)
    return owners


def trainable_among_unlisted(
    unlisted: Mapping[str, tf.Variable], owners: Sequence[Any]
) -> list[str]:
    """The names of the unlisted variables that Keras would train, going by their `keras_owners`.

    Raises:
        UserError: If one was made outside the strategy, where only one replica could train it.
    """
    frozen = identities(
        variable for owner in owners if not owner.trainable for variable in _weights_of(owner)
    )
    names = [
        name
        for name, variable in unlisted.items()
        if variable.trainable and variable.dtype.is_floating and identity(variable) not in frozen
    ]
    if outside := [unlisted[name].name for name in names if name.startswith(OUTSIDE)]:
        raise UserError(
            "The step reads trainable variables that `build_model` did not make: "
            f"{abridged(outside, 5)}. Make and build them there to train them, or set "
            "trainable = False to keep them as they are."
        )
    return names


def output_layer_variables(
    in_use_order: Sequence[tf.Variable], output_sizes: Iterable[int]
) -> list[tf.Variable]:
    """Each kernel whose last axis has one of `output_sizes`, with its bias.

    A kernel whose result the next kernel takes is a hidden layer's, and is left out.
    """
    sizes = set(output_sizes)
    selected = []
    is_in_output_layer = False
    for index, variable in enumerate(in_use_order):
        if variable.shape.rank > 1:
            later_kernels = (later for later in in_use_order[index + 1 :] if later.shape.rank > 1)
            next_input_size = next((kernel.shape[-2] for kernel in later_kernels), None)
            is_in_output_layer = next_input_size != variable.shape[-1]
        if is_in_output_layer and variable.shape.rank and variable.shape[-1] in sizes:
            selected.append(variable)
    return selected


def _weights_of(owner: Any) -> list[Any]:
    return [owner] if isinstance(owner, keras.Variable) else owner.weights
