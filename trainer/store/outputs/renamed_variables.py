"""Giving a SavedModel's variables and assets other names, so that two models can share a folder."""

import os
import uuid
from collections.abc import Mapping

import tensorflow as tf
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

Tensors = Mapping[str, tf.Tensor]  # The content of a checkpoint, by key.
OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


def with_prefix(name: str, prefix: str) -> str:
    """Returns the new name of a variable or an asset."""
    return f"{prefix}_{name}"


def rename_in_graph(graph: bytes, tensors: Tensors, prefix: str) -> bytes:
    """Returns a saved_model.pb that predicts as `graph` does, from renamed variables and assets.

    Args:
        graph: The content of a saved_model.pb.
        tensors: Its checkpoint.
        prefix: The same as for `add_renamed`, which writes the renamed variables.
    """
    model = saved_model_pb2.SavedModel.FromString(graph)
    (meta_graph,) = model.meta_graphs
    for asset in meta_graph.asset_file_def:
        asset.filename = with_prefix(asset.filename, prefix)
    _rename_restored_keys(meta_graph, tensors, prefix)
    _rename_root_attributes(meta_graph, tensors, prefix)
    return model.SerializeToString()


def _rename_restored_keys(
    meta_graph: meta_graph_pb2.MetaGraphDef, tensors: Tensors, prefix: str
) -> None:
    """Renames for TensorFlow Serving, which restores the keys that the restore function lists."""
    keys = [key for key in tensors if key != OBJECT_GRAPH_KEY]
    new_keys = {key.encode(): with_prefix(key, prefix).encode() for key in keys}
    for function in meta_graph.graph_def.library.function:
        for node in function.node_def:
            if node.op == "Const" and node.attr["value"].tensor.string_val:
                strings = node.attr["value"].tensor.string_val
                strings[:] = [new_keys.get(string, string) for string in strings]


def _rename_root_attributes(
    meta_graph: meta_graph_pb2.MetaGraphDef, tensors: Tensors, prefix: str
) -> None:
    """Renames for Python, which restores by the names of attributes, from the root object down."""
    objects = meta_graph.object_graph_def.nodes
    root = objects[0]
    for child in list(root.children):
        name = child.local_name
        if name == "signatures" or objects[child.node_id].WhichOneof("kind") == "function":
            continue
        child.local_name = with_prefix(name, prefix)
        value = tensors.get(f"{name}/.ATTRIBUTES/VARIABLE_VALUE")
        if value is not None:  # Users read `model.classes`, so it keeps its name as a constant.
            constant = meta_graph.graph_def.node.add(name=with_prefix(name, prefix), op="Const")
            constant.attr["dtype"].type = value.dtype.as_datatype_enum
            constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value.numpy(), value.dtype))
            root.children.add(node_id=len(objects), local_name=name)
            objects.add().constant.operation = constant.name


def add_renamed(base: Tensors, tensors: Tensors, prefix: str) -> Tensors:
    """Returns a checkpoint with all of `base`, and with all of `tensors` under their new names."""
    merged = _object_graph(base)
    added = _object_graph(tensors)
    offset = len(merged.nodes)
    for node in added.nodes:
        for child in node.children:
            child.node_id += offset
        for slot in node.slot_variables:
            slot.original_variable_node_id += offset
            slot.slot_variable_node_id += offset
        for attribute in node.attributes:
            attribute.checkpoint_key = with_prefix(attribute.checkpoint_key, prefix)
    for child in added.nodes[0].children:
        name = with_prefix(child.local_name, prefix)
        merged.nodes[0].children.add(node_id=child.node_id, local_name=name)
    merged.nodes.extend(added.nodes)
    renamed = {
        with_prefix(key, prefix): value for key, value in tensors.items() if key != OBJECT_GRAPH_KEY
    }
    return {**base, **renamed, OBJECT_GRAPH_KEY: tf.constant(merged.SerializeToString())}


def _object_graph(tensors: Tensors) -> TrackableObjectGraph:
    if OBJECT_GRAPH_KEY not in tensors:
        return TrackableObjectGraph(nodes=[{}])
    return TrackableObjectGraph.FromString(tensors[OBJECT_GRAPH_KEY].numpy())


def read_checkpoint(path: str) -> Tensors:
    """Reads every tensor of a checkpoint. `path` is that of its index, without `.index`."""
    dtypes = tf.train.load_checkpoint(path).get_variable_to_dtype_map()
    values = tf.raw_ops.RestoreV2(
        prefix=path,
        tensor_names=list(dtypes),
        shape_and_slices=[""] * len(dtypes),
        dtypes=list(dtypes.values()),
    )
    return dict(zip(dtypes, values, strict=True))


def write_checkpoint(path: str, tensors: Tensors, shard_count: int) -> None:
    """Writes a checkpoint in so many shards, which is the only way to choose its files' names."""
    os.makedirs(os.path.dirname(path))
    # Each shard needs a tensor, under a key that no earlier checkpoint has.
    fillers = [{f"filler_{uuid.uuid4().hex}": tf.constant(0)} for _ in range(shard_count - 1)]
    shard_paths = [f"{path}_{index}" for index in range(shard_count)]
    for shard_path, shard in zip(shard_paths, [tensors, *fillers], strict=True):
        tf.raw_ops.SaveV2(
            prefix=shard_path,
            tensor_names=list(shard),
            shape_and_slices=[""] * len(shard),
            tensors=list(shard.values()),
        )
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=shard_paths, destination_prefix=path, delete_old_dirs=False
    )
