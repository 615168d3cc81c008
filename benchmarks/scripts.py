"""What a user would write in place of each command. The scripts use nothing of Lockstep's.

python -m benchmarks.scripts COMMAND DATA EXPORT OUTPUT

Each imports only what it needs, and checks nothing that its result does not depend on.
"""

import collections
import hashlib
import io
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_CORES = len(os.sched_getaffinity(0))
_BATCH_SIZE = 32


def inspect(data: Path, export: str, output: Path) -> None:
    """Summarises a table, or decodes every image. It counts the exact duplicates."""
    if data.is_file():
        import pandas as pd

        table = pd.read_csv(data)
        print(table.describe(include="all"), table.duplicated().sum(), file=sys.stderr)
        return
    from PIL import Image

    def size_and_digest(path: Path) -> tuple[tuple[int, int], bytes]:
        content = path.read_bytes()
        image = Image.open(io.BytesIO(content))
        image.load()
        return image.size, hashlib.sha256(content).digest()

    with ThreadPoolExecutor(_CORES) as pool:
        files = [*data.rglob("*.jpg"), *data.rglob("*.png")]
        sizes, digests = zip(*pool.map(size_and_digest, files), strict=True)
    print(collections.Counter(sizes).most_common(3), len(set(digests)), file=sys.stderr)


def pack(data: Path, export: str, output: Path) -> None:
    """Writes TFRecords as TensorFlow's tutorial does. Images are copied, and not decoded."""
    import tensorflow as tf

    kinds = {bytes: "bytes_list", float: "float_list", int: "int64_list"}
    with tf.io.TFRecordWriter(str(output / "train.tfrecord")) as writer:
        for row in _rows(data):
            example = tf.train.Example()
            for name, value in row.items():
                value = value.encode() if isinstance(value, str) else value
                getattr(example.features.feature[name], kinds[type(value)]).value.append(value)
            writer.write(example.SerializeToString())


def predict(data: Path, export: str, output: Path) -> None:
    """Runs the export on all of the data, and writes its outputs of one number for each example."""
    import pandas as pd

    outputs = _run_export(data, export)
    columns = {name: values for name, values in outputs.items() if values.ndim == 1}
    pd.DataFrame(columns).to_csv(output / "predictions.csv")


def evaluate(data: Path, export: str, output: Path) -> None:
    """Runs the export on all of the data. It is spared reading the labels, and scoring."""
    _run_export(data, export)


def export(data: Path, export: str, output: Path) -> None:
    """Loads the model and saves it again. It is spared building the model, and tracing it."""
    import tensorflow as tf

    tf.saved_model.save(tf.saved_model.load(export), str(output / "model"))


def _rows(data: Path) -> Any:
    if data.is_file():
        import pandas as pd

        yield from pd.read_csv(data).to_dict("records")
        return
    for path in sorted(data.rglob("*.jpg")):
        annotations = [data / "labels" / f"{path.stem}.txt", data / "masks" / f"{path.stem}.png"]
        label = next((each.read_bytes() for each in annotations if each.exists()), path.parent.name)
        yield {"image": path.read_bytes(), "label": label}


def _run_export(data: Path, export: str) -> dict[str, Any]:
    import numpy as np
    import tensorflow as tf

    serve = tf.saved_model.load(export).signatures["serving_default"]
    if data.is_file():
        import pandas as pd

        table = pd.read_csv(data)
        specs = serve.structured_input_signature[1]
        columns = {name: table[name].to_numpy() for name in specs}
        batches = [serve(**{name: tf.constant(columns[name], specs[name].dtype) for name in specs})]
    else:
        paths = tf.data.Dataset.from_tensor_slices(sorted(map(str, data.rglob("*.jpg"))))
        images = paths.map(tf.io.read_file, _CORES).batch(_BATCH_SIZE).prefetch(2)
        batches = [serve(image=batch) for batch in images]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


SCRIPTS = {script.__name__: script for script in (inspect, pack, evaluate, predict, export)}

if __name__ == "__main__":
    command, data, model, output = sys.argv[1:]
    SCRIPTS[command](Path(data), model, Path(output))
