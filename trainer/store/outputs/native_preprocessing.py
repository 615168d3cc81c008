"""An export's second copy of its preprocessing, which uses the native image kernel.

An export must load with nothing but TensorFlow, so that graph is stored as a string. `predict` runs
it only with the very kernel that it was traced with, and so gets the export's own pixels.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from data_io.images.native import build, loading
from trainer.model import graphs


def attach(module: tf.Module, to_features: graphs.Traced) -> bool:
    """Stores the graph if it can, and returns whether it did.

    Args:
        module: What is about to be saved. It then needs a function `predict_from_features`.
        to_features: From a dict of fields to the features, traced with the kernel.
    """
    if to_features.captured_inputs or "LockstepRender" not in graphs.op_types(to_features):
        return False
    (specs,), _ = to_features.structured_input_signature
    facts = {
        "kernel": build.library_name(),
        "inputs": {name: x.name for name, x in zip(sorted(specs), to_features.inputs, strict=True)},
        "outputs": [tensor.name for tensor in to_features.outputs],
    }
    stored = [json.dumps(facts).encode(), to_features.graph.as_graph_def().SerializeToString()]
    module.native_preprocessing = tf.function(lambda: tf.constant(stored), input_signature=[])
    return True


def fastest_predict(module: Any) -> Callable[[Mapping[str, tf.Tensor]], Mapping[str, tf.Tensor]]:
    """Returns a function that gives what a loaded export's `predict` does."""
    if not hasattr(module, "native_preprocessing"):
        return module.predict
    facts_json, graph = module.native_preprocessing().numpy()
    facts = json.loads(facts_json)
    if facts["kernel"] != build.library_name() or isinstance(loading.load(), str):
        return module.predict

    def import_graph() -> None:
        tf.graph_util.import_graph_def(tf.compat.v1.GraphDef.FromString(graph), name="")

    imported = tf.compat.v1.wrap_function(import_graph, [])
    to_features = imported.prune(list(facts["inputs"].values()), facts["outputs"])

    def predict(fields: Mapping[str, tf.Tensor]) -> Mapping[str, tf.Tensor]:
        with tf.device("CPU:0"):
            features = to_features(*(fields[name] for name in facts["inputs"]))
        return module.predict_from_features(features)

    return tf.function(predict, module.predict.input_signature, autograph=False)
