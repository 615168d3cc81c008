"""A user's own tf.data.Dataset as `data`. It has no example numbers, so it is read in its order.

An element is one example, as a dict of fields for `preprocess`, or finished (features, targets).
"""

import re
from collections.abc import Iterator, Mapping

import tensorflow as tf

from data_io.base import internals
from data_io.base.errors import UserError
from data_io.schema import Field, Schema

_AT_ONCE = 256
_SHUFFLES = re.compile(r"(Shuffle|ShuffleAndRepeat|Random)Dataset(V\d)?")


def schema_of(dataset: tf.data.Dataset) -> Schema:
    """Without fields if its elements are finished."""
    spec = dataset.element_spec
    if isinstance(spec, tuple) and len(spec) == 2:
        return Schema()
    if not isinstance(spec, Mapping) or not all(
        isinstance(x, tf.TensorSpec) and x.shape.rank is not None for x in spec.values()
    ):
        raise UserError(
            f"The dataset's elements are {spec}. Give one example at a time, as a dict of plain "
            "tensors of known rank, or give (features, targets)."
        )
    return Schema({name: Field(x.dtype.name, tuple(x.shape.as_list())) for name, x in spec.items()})


def require_an_end(dataset: tf.data.Dataset) -> None:
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UserError("The dataset to evaluate on never ends. Drop its `repeat()`.")


def numbered(
    dataset: tf.data.Dataset,
    context: tf.distribute.InputContext,
    training: bool,
    start: int,
    seed: int,
) -> tf.data.Dataset:
    """This host's (tags, examples), in groups."""
    host, hosts = context.input_pipeline_id, context.num_input_pipelines
    dataset = _with_seeded_shuffles(dataset, seed)
    examples = dataset.unbatch() if _is_batched(dataset) else dataset
    if training:
        tagged = examples.repeat().enumerate().skip(start).shard(hosts, (host - start) % hosts)
    else:  # Hosts might each shuffle it their own way, so one reads all of it.
        tagged = examples.enumerate().take(0 if host else -1)
    return tagged.ragged_batch(_AT_ONCE) if schema_of(dataset).fields else tagged.batch(_AT_ONCE)


def _is_batched(dataset: tf.data.Dataset) -> bool:
    """As in Keras, pairs are taken for batches, unless their first axes show that they are not."""
    firsts = {tuple(x.shape[:1].as_list()) for x in tf.nest.flatten(dataset.element_spec)}
    return not schema_of(dataset).fields and () not in firsts and len(firsts - {(None,)}) < 2


def has_batching_step(dataset: tf.data.Dataset) -> bool:
    """Whether `batch` or the like made its elements, and no `unbatch` came after."""
    steps = (step for step in _steps_back(dataset) if "batch" in step.lower())
    return next(steps, "Unbatch") != "Unbatch"


def with_ancestors(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """It, then each dataset that it is made from, back to the sources."""
    yield dataset
    for earlier in internals.inputs_of(dataset):
        yield from with_ancestors(earlier)


def _steps_back(dataset: tf.data.Dataset) -> Iterator[str]:
    return map(internals.transformation_of, with_ancestors(dataset))


def _with_seeded_shuffles(dataset: tf.data.Dataset, seed: int) -> tf.data.Dataset:
    """A copy whose shuffles are at their first epoch, and follow `seed` unless they have one.

    A shuffle that is the same in every epoch stays as it is. It may divide the data into splits.
    """
    if not any(_SHUFFLES.match(f"{step}Dataset") for step in _steps_back(dataset)):
        return dataset
    try:
        graph = internals.graph_of(dataset)
    except tf.errors.OpError:  # It holds over 2 GB, say. Reading it twice shows if it repeats.
        return dataset
    nodes = {node.name: node for node in graph.node}
    for nth, shuffle in enumerate(x for x in list(graph.node) if _SHUFFLES.fullmatch(x.op)):
        if not any(x.b for name, x in shuffle.attr.items() if name.endswith("_each_iteration")):
            continue
        first = 0 if shuffle.op.startswith("Random") else 2  # After the dataset and its buffer.
        seeds = [nodes[name].attr["value"].tensor for name in shuffle.input[first : first + 2]]
        if not any(map(tf.make_ndarray, seeds)):
            for tensor, value in zip(seeds, (seed, nth + 1), strict=True):
                tensor.CopyFrom(tf.make_tensor_proto(value, tf.int64))
        if nodes[shuffle.input[-1]].attr["dtype"].type == tf.resource.as_datatype_enum:
            # The original's generator counts the epochs that anyone has read.
            shuffle.input[-1] = graph.node.add(name=f"seeds_{nth}", op="DummySeedGenerator").name
    return internals.dataset_from_graph(graph, dataset)
