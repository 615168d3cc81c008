"""A user's own tf.data.Dataset as `data`. It has no example numbers, so it is read in its order.

An element is either one example, as a dict of fields for `preprocess`, or finished
(features, targets), of one example or of a batch.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from data_io.base import internals
from data_io.base.errors import UserError
from data_io.schema import Field, Schema

_CHUNK_EXAMPLES = 256
_SHUFFLE_OP = re.compile(r"(Shuffle|ShuffleAndRepeat|Random)Dataset(V\d)?")


def schema_of(dataset: tf.data.Dataset) -> Schema:
    """Returns the schema of the dataset's examples. It has no fields if they are finished pairs.

    Raises:
        UserError: If the elements are neither pairs nor dicts of plain tensors.
    """
    element = dataset.element_spec
    if isinstance(element, tuple) and len(element) == 2:
        return Schema()
    if not isinstance(element, Mapping) or not all(map(_is_plain_tensor, element.values())):
        raise UserError(
            f"The dataset's elements are {element}. Give one example at a time, as a dict of plain "
            "tensors of known rank, or give (features, targets)."
        )
    return Schema(
        {
            name: Field(spec.dtype.name, tuple(spec.shape.as_list()))
            for name, spec in element.items()
        }
    )


def require_an_end(dataset: tf.data.Dataset) -> None:
    """Raises UserError if a dataset to evaluate on is known to be endless."""
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UserError("The dataset to evaluate on never ends. Drop its `repeat()`.")


def tagged_examples(
    dataset: tf.data.Dataset,
    context: tf.distribute.InputContext,
    training: bool,
    start: int,
    seed: int,
) -> tf.data.Dataset:
    """Returns this host's (tags, examples) in chunks, as `Source.read` would.

    In training, the dataset is repeated and divided between the hosts, from the example `start` on.
    `seed` is for shuffles that have none.
    """
    host = context.input_pipeline_id
    hosts = context.num_input_pipelines
    dataset = _with_seeded_shuffles(dataset, seed)
    examples = dataset.unbatch() if _is_batched(dataset) else dataset
    if training:
        tagged = examples.repeat().enumerate().skip(start).shard(hosts, (host - start) % hosts)
    else:  # Hosts might each shuffle it their own way, so the first reads all and the others none.
        tagged = examples.enumerate().take(-1 if host == 0 else 0)
    if schema_of(dataset).fields:
        return tagged.ragged_batch(_CHUNK_EXAMPLES)
    return tagged.batch(_CHUNK_EXAMPLES)


def has_batching_step(dataset: tf.data.Dataset) -> bool:
    """Returns whether `batch` or the like made the elements, with no `unbatch` after it."""
    for step in _steps_last_first(dataset):
        if "batch" in step.lower():
            return step != "Unbatch"
    return False


def with_ancestors(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """Yields the dataset, then each dataset that it is made from, back to the first."""
    yield dataset
    for parent in internals.inputs_of(dataset):
        yield from with_ancestors(parent)


def _is_plain_tensor(spec: object) -> bool:
    return isinstance(spec, tf.TensorSpec) and spec.shape.rank is not None


def _is_batched(dataset: tf.data.Dataset) -> bool:
    """Takes pairs for batches, as Keras does, unless their first axes show that they are not."""
    specs = tf.nest.flatten(dataset.element_spec)
    first_axes = {tuple(spec.shape[:1].as_list()) for spec in specs}
    has_scalars = () in first_axes
    known_sizes = first_axes - {(None,)}
    return not schema_of(dataset).fields and not has_scalars and len(known_sizes) <= 1


def _steps_last_first(dataset: tf.data.Dataset) -> Iterator[str]:
    return map(internals.transformation_of, with_ancestors(dataset))


def _with_seeded_shuffles(dataset: tf.data.Dataset, seed: int) -> tf.data.Dataset:
    """Returns a copy whose shuffles are at their first epoch, and follow `seed` if they have none.

    A shuffle that is the same in every epoch stays as it is, since it may divide data into splits.
    """
    if not any(_SHUFFLE_OP.match(f"{step}Dataset") for step in _steps_last_first(dataset)):
        return dataset
    try:
        graph = internals.graph_of(dataset)
    except tf.errors.OpError:  # It holds over 2 GB, say. Reading it twice will show if it repeats.
        return dataset
    node_by_name = {node.name: node for node in graph.node}
    shuffles = [node for node in graph.node if _SHUFFLE_OP.fullmatch(node.op)]
    for number, shuffle in enumerate(shuffles):
        if not _reshuffles_each_epoch(shuffle):
            continue
        _seed_if_unseeded(shuffle, node_by_name, seeds=(seed, number + 1))
        last_input = node_by_name[shuffle.input[-1]]
        if last_input.attr["dtype"].type == tf.resource.as_datatype_enum:
            # The original's seed generator has counted every epoch that anyone has read.
            new_generator = graph.node.add(name=f"seeds_{number}", op="DummySeedGenerator")
            shuffle.input[-1] = new_generator.name
    return internals.dataset_from_graph(graph, dataset)


def _reshuffles_each_epoch(shuffle: Any) -> bool:
    return any(value.b for name, value in shuffle.attr.items() if name.endswith("_each_iteration"))


def _seed_if_unseeded(
    shuffle: Any, node_by_name: Mapping[str, Any], seeds: tuple[int, int]
) -> None:
    """Overwrites the two constants that seed a shuffle's node, if both are 0."""
    # A shuffle's first inputs are its dataset and the size of its buffer.
    first = 0 if shuffle.op.startswith("Random") else 2
    inputs = shuffle.input[first : first + 2]
    constants = [node_by_name[name].attr["value"].tensor for name in inputs]
    if not any(map(tf.make_ndarray, constants)):
        for constant, value in zip(constants, seeds, strict=True):
            constant.CopyFrom(tf.make_tensor_proto(value, tf.int64))
