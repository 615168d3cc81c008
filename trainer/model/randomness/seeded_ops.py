"""Makes every random op a function of the example that it is for, with no change to users' code.

While a function is traced within `seeding`, the result of each random op is replaced by noise that
is computed from the examples' seeds. An example then gets the same noise on any replica, in any
microbatch, and after any resume. Which axis of an op's result is the batch is learnt beforehand,
from a trace with a batch size that no other axis has.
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

from data_io.base.internals import with_autograph
from trainer.internals import tf_tracing
from trainer.model import graphs
from trainer.model.randomness import noise, replacements

_thread_state = threading.local()  # Each replica is traced in a thread of its own.

# The first salt of each kind of code. A salt sets apart the ops that use the same seeds. Plain
# Dropout layers have lower ones than these.
MODEL = 1 << 20
PREPROCESS = 1 << 21
WHOLE_BATCH = 1 << 22


class SeededBy(enum.Enum):
    """What a random op's result is a function of. A resume is exact with each."""

    EXAMPLE = enum.auto()
    STEP = enum.auto()  # It has no batch axis, and is the same on every replica and microbatch.
    MICROBATCH = enum.auto()  # The step then looks across examples, and gets virtual batches.


@dataclasses.dataclass
class RandomOp:
    """A random op that a trace has met."""

    name: str  # The op's, which shows its layer.
    seeded_by: SeededBy
    batch_axis: int = 0
    is_seed: bool = False  # Whether its result only seeds other random ops.


@dataclasses.dataclass
class SeedContext:
    """The seeds for one batch, and a record of the random ops that have used them so far."""

    seeds: tf.Tensor  # [examples, 2]
    step_seeds: Callable[[], tf.Tensor] | None = None  # Gives [1, 2]. None for a single example.
    # What an earlier trace found, in the order of the ops. Beyond these, an op's shape decides.
    known_ops: Sequence[RandomOp] = ()
    salt: int = MODEL
    only_dropout: bool = False  # Whether to leave all but plain Dropout layers as they are.
    recomputes: bool = False  # Whether blocks may recompute. Not in inference, nor within a block.
    # For a single element on a CPU, where one stateless op takes far less time than `noise` does.
    uses_stateless_ops: bool = False
    # Loops within this graph give new noise at each pass. Those around it are the trainer's.
    graph: tf.Graph = dataclasses.field(default_factory=tf.compat.v1.get_default_graph)

    random_ops: list[RandomOp] = dataclasses.field(default_factory=list)
    call_counts: collections.Counter[Hashable] = dataclasses.field(
        default_factory=collections.Counter
    )
    salt_offsets: dict[Hashable, int] = dataclasses.field(default_factory=dict)  # By an op's seed.
    # Tensors that are seeded by the step and may seed stateless ops, each with the op that gave it.
    seed_tensors: dict[Hashable, RandomOp | None] = dataclasses.field(default_factory=dict)

    def fork(self) -> "SeedContext":
        """A copy that will give the same noise from here on."""
        return dataclasses.replace(
            self,
            random_ops=self.random_ops.copy(),
            call_counts=self.call_counts.copy(),
            salt_offsets=self.salt_offsets.copy(),
            seed_tensors=self.seed_tensors.copy(),
        )

    @contextlib.contextmanager
    def without_recomputation(self) -> Iterator[None]:
        before = self.recomputes
        self.recomputes = False
        yield
        self.recomputes = before

    def record_op(self, name: str, shape: tf.TensorShape, is_elementwise: bool = True) -> RandomOp:
        """Decides what the next random op is seeded by.

        Args:
            name: The op's.
            shape: That of its result.
            is_elementwise: Whether its result could be made one example at a time.
        """
        batch_axes = self._possible_batch_axes(shape)
        if self.step_seeds is None:
            random_op = RandomOp(name, SeededBy.MICROBATCH)
        elif len(self.random_ops) < len(self.known_ops):
            random_op = dataclasses.replace(self.known_ops[len(self.random_ops)])
        elif batch_axes and is_elementwise:
            random_op = RandomOp(name, SeededBy.EXAMPLE, batch_axes[0])
        elif batch_axes or not shape.is_fully_defined() or graphs.loop_counters(self.graph):
            random_op = RandomOp(name, SeededBy.MICROBATCH)  # A loop may run over the examples.
        else:
            random_op = RandomOp(name, SeededBy.STEP)
        self.random_ops.append(random_op)
        return random_op

    def keys(self, seeded_by: SeededBy, salt: tf.Tensor | int) -> tf.Tensor:
        """The keys for `noise.bits`: one for each example, or a single one."""
        for counter in graphs.loop_counters(self.graph):
            salt = noise.scramble(salt + noise.hash_to_scalar(counter))
        if seeded_by is SeededBy.STEP and self.step_seeds:
            return noise.keys(self.step_seeds(), salt)
        return noise.keys(self.seeds if seeded_by is SeededBy.EXAMPLE else self.seeds[:1], salt)

    def next_salt(self, op_seed: Hashable | None) -> int:
        """A new salt, unless an earlier op had the same seed.

        Ops with equal seeds must stay equal, since an image and its mask are often flipped so.
        """
        return self.salt + self.salt_offsets.setdefault(op_seed or object(), len(self.salt_offsets))

    def seed_for_generator(self, generator: object, initial_seed: Hashable | None) -> tf.Tensor:
        """In place of a seed generator's next seed, which would depend on all that ran before."""
        self.call_counts[id(generator)] += 1
        op_seed = (initial_seed, self.call_counts[id(generator)]) if initial_seed else None
        keys = self.keys(SeededBy.STEP, self.next_salt(op_seed))
        seed = tf.cast(noise.bits(keys, [2]), tf.int32)
        self.seed_tensors[seed.ref()] = None
        return seed

    def _possible_batch_axes(self, shape: tf.TensorShape) -> list[int]:
        """The axes that are multiples of the batch size, as TimeDistributed's first axis is."""
        batch_size = self.seeds.shape[0]
        if not batch_size or not shape.rank:
            return []
        return [axis for axis, length in enumerate(shape) if length and length % batch_size == 0]


@contextlib.contextmanager
def seeding(context: SeedContext) -> Iterator[SeedContext]:
    """Makes the random ops that are traced within the block follow the context's seeds."""
    is_intercepting_already = _intercepting_context() is not None
    with contextlib.ExitStack() as stack:
        if not (context.only_dropout or tf.executing_eagerly() or is_intercepting_already):
            stack.enter_context(tf_tracing.watching_ops(_replace_random_op))
            stack.enter_context(tf_tracing.seeds_from(_seed_for_generator))
            stack.enter_context(tf_tracing.calling_functions_through(_inline_if_random))
            stack.enter_context(graphs.without_a_global_seed())
        stack.enter_context(_as_current(context))
        yield context


def current() -> SeedContext | None:
    """The context of the innermost `seeding` block in this thread."""
    return getattr(_thread_state, "context", None)


@contextlib.contextmanager
def _as_current(context: SeedContext | None) -> Iterator[None]:
    before = current()
    _thread_state.context = context
    try:
        yield
    finally:
        _thread_state.context = before


def _intercepting_context() -> SeedContext | None:
    context = current()
    if context is None or context.only_dropout or tf.executing_eagerly():
        return None
    return context


def _seed_for_generator(
    generator: object, get_initial_seed: Callable[[], Hashable | None]
) -> tf.Tensor | None:
    context = _intercepting_context()
    return context.seed_for_generator(generator, get_initial_seed()) if context else None


def _inline_if_random(call: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    """A `tf.function` has one trace for all its calls, so one with random ops is inlined."""
    if not _intercepting_context():
        return call(function, *args, **kwargs)
    with _as_current(None):
        traced = function.get_concrete_function(*args, **kwargs)
        if not any(map(graphs.is_random, graphs.op_types(traced))):
            return call(function, *args, **kwargs)
    return with_autograph(function.python_function)(*args, **kwargs)


def _replace_random_op(op: tf.Operation) -> Sequence[tf.Tensor] | None:
    """Called for each op that is traced. Returns its new results, or None to keep its own."""
    context = _intercepting_context()
    if not context or not graphs.is_random(op.type):
        return None
    distribution = re.sub(r"^Stateless|V\d$", "", op.type)
    replace = _replace_stateless if op.type.startswith("Stateless") else _replace_stateful
    results = replace(context, op, distribution)
    for result, original in zip(results or (), op.outputs, strict=False):
        result.set_shape(original.shape)
    return results


def _replace_stateful(
    context: SeedContext, op: tf.Operation, distribution: str
) -> Sequence[tf.Tensor] | None:
    is_elementwise = distribution in replacements.FROM_BITS
    if not is_elementwise and distribution not in replacements.FROM_ONE_SEED:
        return None
    random_op = context.record_op(op.name, op.outputs[0].shape, is_elementwise)
    salt = context.next_salt(op.get_attr("seed2"))

    stateless_op = replacements.STATELESS_OPS.get(distribution)
    if context.uses_stateless_ops and stateless_op and not graphs.loop_counters(context.graph):
        seed = tf.reshape(context.seeds, [2]) + tf.constant([0, salt % 2**31])
        return [stateless_op(shape=op.inputs[0], seed=seed, dtype=op.outputs[0].dtype)]

    keys = context.keys(random_op.seeded_by, salt)
    if not is_elementwise:
        seed = tf.cast(noise.bits(keys, [2]), tf.int32)
        return tf.nest.flatten(replacements.FROM_ONE_SEED[distribution](op, seed))
    result = _from_keys(op, distribution, keys, random_op.batch_axis)
    if random_op.seeded_by is SeededBy.STEP:
        context.seed_tensors[result.ref()] = random_op
    return [result]


def _replace_stateless(
    context: SeedContext, op: tf.Operation, distribution: str
) -> Sequence[tf.Tensor] | None:
    """Only if its seed is itself random. Any other seed is the user's own choice."""
    input_names = [argument.name for argument in op.op_def.input_arg]
    seed_names = [name for name in ("seed", "key") if name in input_names]
    only_derives_a_key = "Get" in distribution  # As StatelessRandomGetKeyCounter does.
    if not seed_names or only_derives_a_key or context.step_seeds is None:
        return None
    seed_index = input_names.index(seed_names[0])
    seed = op.inputs[seed_index]
    origins = [
        context.seed_tensors[tensor.ref()]
        for tensor in graphs.inputs_of(seed)
        if tensor.ref() in context.seed_tensors
    ]
    if not origins:
        return None
    for origin in origins:
        if origin is not None:
            origin.is_seed = True

    is_elementwise = distribution in replacements.FROM_BITS
    random_op = context.record_op(op.name, op.outputs[0].shape, is_elementwise)
    if random_op.seeded_by is SeededBy.STEP:
        context.seed_tensors[op.outputs[0].ref()] = random_op
        return None

    # Not `context.keys`, because a seed that is the same at each pass of a loop is meant to be.
    seeds = context.seeds if random_op.seeded_by is SeededBy.EXAMPLE else context.seeds[:1]
    keys = noise.keys(seeds, noise.hash_to_scalar(seed))
    if is_elementwise:
        return [_from_keys(op, distribution, keys, random_op.batch_axis)]
    new_seed = noise.integers(noise.bits(keys, seed.shape), seed.dtype)
    return graphs.copy_op_with_input(op, seed_index, new_seed)


def _from_keys(op: tf.Operation, distribution: str, keys: tf.Tensor, batch_axis: int) -> tf.Tensor:
    replacement = replacements.FROM_BITS[distribution]
    return replacement(op, lambda shape: noise.bits(keys, shape, batch_axis))
