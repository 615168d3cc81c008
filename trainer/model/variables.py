"""Every variable that a step reads, whether or not the model lists it."""

import collections
import contextlib
import gc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
import tf_keras

from data_io.base.errors import UserError, abridged
from trainer import internals
from trainer.model.graphs import Traced

# How the names of those that it does not list start: made by `build_model`, or before it.
UNLISTED, OUTSIDE = "unlisted/", "outside/"


def unwrapped(variable: Any) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


def is_variable(weight: Any) -> bool:
    """tf_keras lists a lookup layer's table among the weights too."""
    return isinstance(unwrapped(weight), tf.Variable)


def named(variables: Iterable[Any], prefix: str = "") -> dict[str, tf.Variable]:
    """By names that are the same in every process."""
    found = {}
    uses: collections.Counter[str] = collections.Counter()
    for variable in filter(is_variable, variables):
        is_keras_3 = isinstance(variable, keras.Variable)
        name = prefix + (variable.path if is_keras_3 else variable.name.removesuffix(":0"))
        found[f"{name}~{uses[name]}" if uses[name] else name] = unwrapped(variable)
        uses[name] += 1
    return found


def identity(variable: Any) -> int:
    """The same through any wrapper."""
    return id(internals.handles(unwrapped(variable))[0] if is_variable(variable) else variable)


@contextlib.contextmanager
def noting_creations() -> Iterator[list[tf.Variable]]:
    made: list[tf.Variable] = []

    def note(create: Any, **options: Any) -> tf.Variable:
        made.append(variable := create(**options))
        return variable

    with tf.variable_creator_scope(note):
        yield made


def in_order_of_use(traced: Traced, candidates: Iterable[tf.Variable]) -> list[tf.Variable]:
    """Those that it reads. Of two that share a handle, the first stands for both."""
    owners: dict[int, tf.Variable] = {}
    for variable in candidates:
        for handle in internals.handles(variable):
            owners.setdefault(id(handle), variable)
    read = (owners[id(x)] for x in traced.captured_inputs if id(x) in owners)
    return list({id(variable): variable for variable in read}.values())


def beyond_the_model(
    traced: Traced, listed: Sequence[tf.Variable], made: Sequence[tf.Variable]
) -> dict[str, tf.Variable]:
    """Those that `traced` reads, and that are not `listed`."""
    known = set(map(id, listed))
    others = [
        x
        for x in in_order_of_use(traced, [*listed, *made, *traced.variables])
        if id(x) not in known
    ]
    read, own = set(map(id, others)), set(map(id, made))
    # Keras numbers the layers that are made elsewhere by all that the process did before.
    outside = {f"{OUTSIDE}{n}": x for n, x in enumerate(x for x in others if id(x) not in own)}
    return named((x for x in made if id(x) in read), UNLISTED) | outside


def require_fixed_shapes(by_name: dict[str, tf.Variable]) -> None:
    if varying := [name for name, x in by_name.items() if not x.shape.is_fully_defined()]:
        raise UserError(
            f"A checkpoint needs variables of a fixed shape, unlike {abridged(varying, 5)}. "
            "Leave None out of their `shape`."
        )


def keras_objects_of(variables: Iterable[tf.Variable]) -> list[Any]:
    """The layers and the Keras 3 variables that hold these, wherever they are kept."""
    if not (wanted := set(map(identity, variables))):
        return []
    kinds, found = (tf_keras.layers.Layer, keras.Variable), []
    for one in (x for x in gc.get_objects() if issubclass(type(x), kinds)):
        with contextlib.suppress(ValueError, AttributeError, TypeError):  # It was never built.
            held = [one] if isinstance(one, keras.Variable) else one.weights
            found += [one] * bool(wanted & set(map(identity, held)))
    return found


def trainable_among(others: dict[str, tf.Variable], holders: Sequence[Any]) -> list[str]:
    """As Keras says. Refuses any that could be trained on one replica only."""
    frozen = {
        identity(variable)
        for holder in holders
        if not holder.trainable
        for variable in ([holder] if isinstance(holder, keras.Variable) else holder.weights)
    }
    names = [
        name
        for name, x in others.items()
        if x.trainable and x.dtype.is_floating and identity(x) not in frozen
    ]
    if early := [others[name].name for name in names if name.startswith(OUTSIDE)]:
        raise UserError(
            "The step reads trainable variables that `build_model` did not make: "
            f"{abridged(early, 5)}. Make and build them there to train them, or set "
            "trainable = False to keep them as they are."
        )
    return names


def last_layers(used: Sequence[tf.Variable], sizes: Iterable[int]) -> list[tf.Variable]:
    """Of variables in order of use: each kernel that ends in one of `sizes`, with its bias.

    Not one whose result the next kernel takes.
    """
    found, is_last, wanted = [], False, set(sizes)
    for nth, variable in enumerate(used):
        if variable.shape.rank > 1:
            following = next((x.shape[-2] for x in used[nth + 1 :] if x.shape.rank > 1), None)
            is_last = following != variable.shape[-1]
        if is_last and variable.shape.rank and variable.shape[-1] in wanted:
            found.append(variable)
    return found
