"""Has the tf.data service make the training batches, and puts them back in order.

The stream is cut into numbered *chunks* of a few batches. A chunk is a function of its number, so
any worker of the service can make it, and so can the trainer. Chunks that arrive early wait in a
buffer. When that is full, the trainer takes the missing ones for lost, and makes them itself.

It is all tf.data ops, so that it also runs on a pod's hosts.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from data_io import pipeline
from data_io.pipeline import Batch, Plan

_MIN_EXAMPLES_PER_CHUNK = 128  # Each chunk starts a pipeline of its own.
_CHUNKS_AT_ONCE = 2  # One is read while the other is preprocessed.
_BUFFER_BYTES = 1 << 30
_MIN_WAITING_CHUNKS = 4
_MAX_WAITING_CHUNKS = 256


class _Buffer(NamedTuple):
    numbers: tf.Tensor  # Of the chunk in each slot. A slot whose number is below `due` is free.
    slots: tuple[tf.TensorArray, ...]  # One for each tensor of a chunk.
    due: tf.Tensor  # The number of the next chunk to give out.


def from_service(
    make_batches: Callable[[Plan], tf.data.Dataset], plan: Plan, hosts: int
) -> tf.data.Dataset:
    """Returns what `make_batches(plan)` would, made by the service at `plan.options.service`."""
    chunk_size = -(-_MIN_EXAMPLES_PER_CHUNK // plan.batch_size) * plan.batch_size

    def make_chunk(number: tf.Tensor) -> Batch:
        start = plan.start + number * chunk_size * hosts
        batches = make_batches(
            dataclasses.replace(plan, start=start, stop=start + chunk_size * hosts)
        )
        return batches.rebatch(chunk_size, drop_remainder=True).take(1).get_single_element()

    chunks = tf.data.Dataset.range(tf.int64.max).map(
        lambda number: (number, make_chunk(number)), _CHUNKS_AT_ONCE
    )
    service = tf.data.experimental.service
    arriving = chunks.apply(
        service.distribute(service.ShardingPolicy.DYNAMIC, plan.options.service)
    )
    capacity = _BUFFER_BYTES // pipeline.bytes_per_element(chunks)
    capacity = min(max(capacity, _MIN_WAITING_CHUNKS), _MAX_WAITING_CHUNKS)
    return in_order(arriving, make_chunk, capacity).rebatch(plan.batch_size, drop_remainder=True)


def in_order(
    arriving: tf.data.Dataset, make_chunk: Callable[[tf.Tensor], Batch], capacity: int
) -> tf.data.Dataset:
    """Returns the chunks 0, 1, 2 and so on, each once.

    Args:
        arriving: Pairs of a number and its chunk, in any order. Any may be missing or repeated.
        make_chunk: Makes the chunk of a number that did not arrive in time.
        capacity: The most chunks that wait.
    """
    _, chunk_spec = arriving.element_spec
    specs = tf.nest.flatten(chunk_spec)

    def receive(buffer: _Buffer, arrival: tuple[tf.Tensor, Batch]) -> tuple[_Buffer, object]:
        number, chunk = arrival
        slot = tf.argmax(buffer.numbers < buffer.due, output_type=tf.int32)  # The first free one.
        numbers = tf.tensor_scatter_nd_update(buffer.numbers, [[slot]], [number])
        pairs = zip(buffer.slots, tf.nest.flatten(chunk), strict=True)
        slots = tuple(array.write(slot, values) for array, values in pairs)

        # With no slot free, the least number is beyond `due`, and all before it are given up.
        (due,) = tf.while_loop(
            lambda due: tf.reduce_any(numbers == due),
            lambda due: [due + 1],
            [tf.maximum(buffer.due, tf.reduce_min(numbers))],
        )
        new_buffer = _Buffer(numbers, slots, due)
        return new_buffer, (buffer.due, new_buffer)

    def give_out(first: tf.Tensor, buffer: _Buffer) -> tf.data.Dataset:
        def chunk_of(number: tf.Tensor) -> Batch:
            is_its_slot = buffer.numbers == number
            slot = tf.argmax(is_its_slot, output_type=tf.int32)

            def read_slot() -> Batch:
                tensors = [array.read(slot) for array in buffer.slots]
                return tf.nest.pack_sequence_as(chunk_spec, tensors)

            return tf.cond(tf.reduce_any(is_its_slot), read_slot, lambda: make_chunk(number))

        return tf.data.Dataset.range(first, buffer.due).map(chunk_of)

    empty = _Buffer(
        numbers=tf.fill([capacity], tf.constant(-1, tf.int64)),
        slots=tuple(
            tf.TensorArray(spec.dtype, capacity, clear_after_read=False, element_shape=spec.shape)
            for spec in specs
        ),
        due=tf.constant(0, tf.int64),
    )
    return arriving.scan(empty, receive).flat_map(give_out)
