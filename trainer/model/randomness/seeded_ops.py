"""Tying every random op to the example that it is drawn for, with no change to the user's code.

While a function is traced within `pinned`, the result of each random op is swapped for noise made
from the examples' seeds. Which axis of such a draw is the batch is learnt beforehand, by a survey:
a trace with a batch size that nothing else in the model has.
"""

import collections
import contextlib
import dataclasses
import enum
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from trainer import internals
from trainer.model import graphs
from trainer.model.randomness import noise

_current = threading.local()  # Each replica is traced in a thread of its own.
# Where their salts start. Dropout layers have lower ones.
MODEL, PREPROCESS, WHOLE_BATCH = 1 << 20, 1 << 21, 1 << 22


class Tie(enum.Enum):
    """What a draw is a function of. A resume is exact with each."""

    EXAMPLE = enum.auto()
    STEP = enum.auto()  # It has no batch axis, and is the same on every replica and microbatch.
    MICROBATCH = enum.auto()  # Then the run depends on the topology.


@dataclasses.dataclass
class Draw:
    name: str  # Of its op, which shows the layer.
    tie: Tie
    axis: int = 0
    is_seed: bool = False  # It only seeds other draws.


@dataclasses.dataclass
class Pinning:
    seeds: tf.Tensor  # [examples, 2]
    step_seeds: Callable[[], tf.Tensor] | None = None  # [1, 2]. None if there is one example.
    surveyed: Sequence[Draw] = ()  # Beyond these, the draws' shapes decide.
    salt: int = MODEL
    only_dropout: bool = False  # As runs of format version 1 have it.
    recomputes: bool = False  # Whether blocks do so. Not in inference, nor within a block.
    # For one element on a CPU. One stateless op takes far less time there than `noise` does.
    uses_stateless_ops: bool = False
    # The loops around it are the trainer's, and must make no difference.
    graph: tf.Graph = dataclasses.field(default_factory=tf.compat.v1.get_default_graph)
    draws: list[Draw] = dataclasses.field(default_factory=list)
    calls: collections.Counter[Hashable] = dataclasses.field(default_factory=collections.Counter)
    streams: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    # Tensors that are tied to the step, and may seed stateless ops.
    sources: dict[Hashable, Draw | None] = dataclasses.field(default_factory=dict)

    def fork(self) -> "Pinning":
        """One that will make the same draws from here on."""
        own = {
            name: getattr(self, name).copy() for name in ("draws", "calls", "streams", "sources")
        }
        return dataclasses.replace(self, **own)

    @contextlib.contextmanager
    def within_a_block(self) -> Iterator[None]:
        before, self.recomputes = self.recomputes, False
        yield
        self.recomputes = before

    def next_draw(self, name: str, shape: tf.TensorShape, by_rows: bool = True) -> Draw:
        """`by_rows` is whether its op could be made example by example."""
        size, sizes = self.seeds.shape[0], shape.as_list() if shape.rank else []
        axes = [nth for nth, length in enumerate(sizes) if length and size and length % size == 0]
        if self.step_seeds is None:
            draw = Draw(name, Tie.MICROBATCH)
        elif len(self.draws) < len(self.surveyed):
            draw = dataclasses.replace(self.surveyed[len(self.draws)])
        elif axes and by_rows:
            draw = Draw(name, Tie.EXAMPLE, axes[0])
        else:  # A loop may run over the examples.
            is_shared = (
                not axes and shape.is_fully_defined() and not graphs.loop_counters(self.graph)
            )
            draw = Draw(name, Tie.STEP if is_shared else Tie.MICROBATCH)
        self.draws.append(draw)
        return draw

    def keys(self, tie: Tie, salt: tf.Tensor | int) -> tf.Tensor:
        for counter in graphs.loop_counters(self.graph):
            salt = noise.scramble(salt + noise.fold(counter))
        if tie is Tie.STEP and self.step_seeds:
            return noise.keys(self.step_seeds(), salt)
        return noise.keys(self.seeds if tie is Tie.EXAMPLE else self.seeds[:1], salt)

    def salt_of(self, stream: Hashable | None) -> int:
        """Ops with equal seeds stay equal: an image and its mask are often flipped that way."""
        return self.salt + self.streams.setdefault(stream or object(), len(self.streams))

    def generated_seed(self, generator: object, seed: Hashable | None) -> tf.Tensor:
        """In place of a generator's next one, which would depend on all that ran before."""
        self.calls[id(generator)] += 1
        salt = self.salt_of(seed and (seed, self.calls[id(generator)]))
        pair = tf.cast(noise.bits(self.keys(Tie.STEP, salt), [2]), tf.int32)
        self.sources[pair.ref()] = None
        return pair


def current() -> Pinning | None:
    return getattr(_current, "pinning", None)


@contextlib.contextmanager
def _as_current(pinning: Pinning | None) -> Iterator[None]:
    before, _current.pinning = current(), pinning
    try:
        yield
    finally:
        _current.pinning = before


@contextlib.contextmanager
def pinned(pinning: Pinning) -> Iterator[Pinning]:
    with contextlib.ExitStack() as stack:
        if not (pinning.only_dropout or tf.executing_eagerly() or _active()):
            stack.enter_context(internals.watching_ops(_swap))
            stack.enter_context(internals.seeds_from(_generated_seed))
            stack.enter_context(internals.calling_functions_through(_call_function))
            stack.enter_context(graphs.without_a_global_seed())
        stack.enter_context(_as_current(pinning))
        yield pinning


def _active() -> Pinning | None:
    pinning = current()
    return None if not pinning or pinning.only_dropout or tf.executing_eagerly() else pinning


def _generated_seed(generator: object, seed: Callable[[], Hashable | None]) -> tf.Tensor | None:
    return pinning.generated_seed(generator, seed()) if (pinning := _active()) else None


def _call_function(call: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    """A `tf.function` has one trace for all its calls, so one that draws is written out."""
    if not _active():
        return call(function, *args, **kwargs)
    with _as_current(None):
        traced = function.get_concrete_function(*args, **kwargs)
        if not any(map(graphs.is_random, graphs.op_types(traced))):
            return call(function, *args, **kwargs)
    return internals.with_autograph(function.python_function)(*args, **kwargs)


def _swap(op: tf.Operation) -> Sequence[tf.Tensor] | None:
    if not (pinning := _active()) or not graphs.is_random(op.type):
        return None
    kind = re.sub(r"^Stateless|V\d$", "", op.type)
    swap = _swap_stateless if op.type.startswith("Stateless") else _swap_stateful
    swapped = swap(pinning, op, kind)
    for new, old in zip(swapped or (), op.outputs, strict=False):
        new.set_shape(old.shape)
    return swapped


def _swap_stateful(pinning: Pinning, op: tf.Operation, kind: str) -> Sequence[tf.Tensor] | None:
    if kind not in _BY_ROWS and kind not in _WHOLE:
        return None
    draw = pinning.next_draw(op.name, op.outputs[0].shape, kind in _BY_ROWS)
    salt = pinning.salt_of(op.get_attr("seed2"))
    if (
        pinning.uses_stateless_ops
        and kind in _STATELESS
        and not graphs.loop_counters(pinning.graph)
    ):
        seed = tf.reshape(pinning.seeds, [2]) + tf.constant([0, salt % 2**31])
        return [_STATELESS[kind](shape=op.inputs[0], seed=seed, dtype=op.outputs[0].dtype)]
    keys = pinning.keys(draw.tie, salt)
    if kind in _WHOLE:
        return tf.nest.flatten(_WHOLE[kind](op, tf.cast(noise.bits(keys, [2]), tf.int32)))
    result = _BY_ROWS[kind](op, lambda shape: noise.bits(keys, shape, draw.axis))
    if draw.tie is Tie.STEP:
        pinning.sources[result.ref()] = draw
    return [result]


def _swap_stateless(pinning: Pinning, op: tf.Operation, kind: str) -> Sequence[tf.Tensor] | None:
    """Only if its seed is itself random. Any other seed is the user's own choice."""
    names = [argument.name for argument in op.op_def.input_arg]
    nth = next((names.index(name) for name in ("seed", "key") if name in names), None)
    if nth is None or "Get" in kind or pinning.step_seeds is None:
        return None
    seed = op.inputs[nth]
    origins = [x.ref() for x in graphs.inputs_of(seed) if x.ref() in pinning.sources]
    if not origins:
        return None
    for source in filter(None, map(pinning.sources.get, origins)):
        source.is_seed = True
    draw = pinning.next_draw(op.name, op.outputs[0].shape, kind in _BY_ROWS)
    if draw.tie is Tie.STEP:
        pinning.sources[op.outputs[0].ref()] = draw
        return None
    # Not by `pinning.keys`: a seed that is the same at each pass of a loop is meant to be.
    seeds = pinning.seeds if draw.tie is Tie.EXAMPLE else pinning.seeds[:1]
    keys = noise.keys(seeds, noise.fold(seed))
    if kind in _BY_ROWS:
        return [_BY_ROWS[kind](op, lambda shape: noise.bits(keys, shape, draw.axis))]
    return graphs.again_with(op, nth, noise.whole_numbers(noise.bits(keys, seed.shape), seed.dtype))


def _categories(op: tf.Operation, bits: Callable[[Any], tf.Tensor]) -> tf.Tensor:
    logits, samples = op.inputs[:2]
    return noise.categories(bits([tf.shape(logits)[0], samples]), logits, op.outputs[0].dtype)


def _sample_shape(op: tf.Operation) -> tf.Tensor:
    return tf.concat([tf.cast(op.inputs[0], tf.int32), tf.shape(op.inputs[1])], 0)


def _crop(op: tf.Operation, seed: tf.Tensor) -> Sequence[tf.Tensor]:
    names = ("aspect_ratio_range", "area_range", "max_attempts", "use_image_if_no_bounding_boxes")
    size, regions, covered = op.inputs
    options = {name: op.get_attr(name) for name in names}
    return tf.image.stateless_sample_distorted_bounding_box(size, regions, seed, covered, **options)


def _of_shape(make: Callable[..., tf.Tensor], *more: Any) -> Callable[..., tf.Tensor]:
    return lambda op, bits: make(bits(op.inputs[0]), op.outputs[0].dtype, *more)


# From the op, and a function that gives random bits of any shape.
_BY_ROWS: dict[str, Callable[..., tf.Tensor]] = {
    "RandomUniform": _of_shape(noise.uniform),
    "RandomStandardNormal": _of_shape(noise.normal),
    "RandomNormal": _of_shape(noise.normal),
    "TruncatedNormal": _of_shape(noise.normal, True),
    "RandomUniformFullInt": _of_shape(noise.whole_numbers),
    "RandomUniformInt": lambda op, bits: noise.between(bits(op.inputs[0]), *op.inputs[-2:]),
    "Multinomial": _categories,
}
_STATELESS = {
    "RandomUniform": tf.raw_ops.StatelessRandomUniform,
    "RandomStandardNormal": tf.raw_ops.StatelessRandomNormal,
    "TruncatedNormal": tf.raw_ops.StatelessTruncatedNormal,
}
# From the op, and one seed for all of its result.
_WHOLE: dict[str, Callable[..., Any]] = {
    "RandomShuffle": lambda op, seed: tf.gather(
        op.inputs[0], tf.argsort(tf.random.stateless_uniform(tf.shape(op.inputs[0])[:1], seed))
    ),
    "RandomGamma": lambda op, seed: tf.random.stateless_gamma(
        _sample_shape(op), seed, op.inputs[1], dtype=op.outputs[0].dtype
    ),
    "RandomPoisson": lambda op, seed: tf.random.stateless_poisson(
        _sample_shape(op), seed, op.inputs[1], op.outputs[0].dtype
    ),
    "SampleDistortedBoundingBox": _crop,
}
