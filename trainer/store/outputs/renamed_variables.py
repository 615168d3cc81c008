"""A SavedModel's twin, whose variables and assets have other names and can lie beside its own."""

import os
import uuid
from collections.abc import Mapping

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

Tensors = Mapping[str, tf.Tensor]  # A checkpoint, by key.
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


def renamed(name: str, tag: str) -> str:
    return f"{tag}_{name}"


def twin_graph(graph: bytes, tensors: Tensors, tag: str) -> bytes:
    """The content of a saved_model.pb that answers alike, from what `with_twin` adds."""
    model = saved_model_pb2.SavedModel.FromString(graph)
    (meta_graph,) = model.meta_graphs
    for asset in meta_graph.asset_file_def:
        asset.filename = renamed(asset.filename, tag)

    # TensorFlow Serving restores by the keys that the graph's restore function lists.
    keys = {key.encode(): renamed(key, tag).encode() for key in tensors if key != _OBJECT_GRAPH}
    for function in meta_graph.graph_def.library.function:
        for node in function.node_def:
            if node.op == "Const" and node.attr["value"].tensor.string_val:
                strings = node.attr["value"].tensor.string_val
                strings[:] = [keys.get(string, string) for string in strings]

    # Python restores by the names of attributes, from the root object down.
    objects = meta_graph.object_graph_def.nodes
    for child in list(objects[0].children):
        name, kind = child.local_name, objects[child.node_id].WhichOneof("kind")
        if kind == "function" or name == "signatures":
            continue
        child.local_name = renamed(name, tag)
        value = tensors.get(f"{name}/.ATTRIBUTES/VARIABLE_VALUE")
        if value is not None:  # Users read `model.classes`, so it keeps its name as a constant.
            constant = meta_graph.graph_def.node.add(name=renamed(name, tag), op="Const")
            constant.attr["dtype"].type = value.dtype.as_datatype_enum
            constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value.numpy(), value.dtype))
            objects[0].children.add(node_id=len(objects), local_name=name)
            objects.add().constant.operation = constant.name
    return model.SerializeToString()


def with_twin(base: Tensors, tensors: Tensors, tag: str) -> Tensors:
    """A checkpoint that restores both the model of `base` and the twin of that of `tensors`."""
    objects, twin = _object_graph(base), _object_graph(tensors)
    offset = len(objects.nodes)
    for node in twin.nodes:
        for child in node.children:
            child.node_id += offset
        for slot in node.slot_variables:
            slot.original_variable_node_id += offset
            slot.slot_variable_node_id += offset
        for attribute in node.attributes:
            attribute.checkpoint_key = renamed(attribute.checkpoint_key, tag)
    for child in twin.nodes[0].children:
        objects.nodes[0].children.add(
            node_id=child.node_id, local_name=renamed(child.local_name, tag)
        )
    objects.nodes.extend(twin.nodes)
    added = {renamed(key, tag): value for key, value in tensors.items() if key != _OBJECT_GRAPH}
    return {**base, **added, _OBJECT_GRAPH: tf.constant(objects.SerializeToString())}


def _object_graph(tensors: Tensors) -> TrackableObjectGraph:
    if _OBJECT_GRAPH not in tensors:
        return TrackableObjectGraph(nodes=[{}])
    return TrackableObjectGraph.FromString(tensors[_OBJECT_GRAPH].numpy())


def read_checkpoint(prefix: str) -> Tensors:
    dtypes = tf.train.load_checkpoint(prefix).get_variable_to_dtype_map()
    values = tf.raw_ops.RestoreV2(
        prefix=prefix,
        tensor_names=list(dtypes),
        shape_and_slices=[""] * len(dtypes),
        dtypes=list(dtypes.values()),
    )
    return dict(zip(dtypes, values, strict=True))


def write_checkpoint(prefix: str, tensors: Tensors, shard_count: int) -> None:
    """The number of shards is part of each data file's name, and the only way to choose that."""
    os.makedirs(os.path.dirname(prefix))
    # Each shard needs a tensor, under a key that no earlier checkpoint has.
    fillers = [{f"filler_{uuid.uuid4().hex}": tf.constant(0)} for _ in range(shard_count - 1)]
    shards = [tensors, *fillers]
    prefixes = [f"{prefix}_{nth}" for nth in range(shard_count)]
    for shard_prefix, shard in zip(prefixes, shards, strict=True):
        tf.raw_ops.SaveV2(
            prefix=shard_prefix,
            tensor_names=list(shard),
            shape_and_slices=[""] * len(shard),
            tensors=list(shard.values()),
        )
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=prefixes, destination_prefix=prefix, delete_old_dirs=False
    )
