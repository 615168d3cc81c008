"""An experiment's input, taken apart: its files go to Lockstep, and its functions stay its own."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import tensorflow as tf

from data_io import discover
from data_io.base.errors import UserError
from data_io.base.internals import with_autograph
from data_io.base.splits import TRAIN
from data_io.dataset import Data
from data_io.formats.tree import Tree
from data_io.hints import Hints
from data_io.sources import user_file
from data_io.sources.tfrecord import foreign, packed
from data_io.storage import files
from tasks.adapters.recording import explaining

Stage = Callable[..., Any] | None
# Arguments of Model Garden's reader that decide which examples come, as only an order may.
_BEYOND_AN_ORDER = {
    "sample_fn": "samples or repeats examples (as repeated_augment does)",
    "filter_fn": "drops some examples",
    "combine_fn": "mixes several data sets",
    "transform_and_batch_fn": "makes its own batches",
}


@dataclasses.dataclass(frozen=True)
class Reader:
    decoder: Stage = None
    parser: Stage = None
    on_batches: Stage = None
    obstacle: str | None = None  # Why Lockstep cannot do the reading.

    def example(self, record: tf.Tensor) -> Any:
        return mapped(self.parser, mapped(self.decoder, record))


def mapped(stage: Stage, value: Any) -> Any:
    """As `Dataset.map` calls it."""
    if stage is None:
        return value
    with explaining("The experiment's decoder or parser"):
        return with_autograph(stage)(*(value if type(value) is tuple else [value]))


def take_apart(task: Any, params: Any, key: str) -> Reader:
    """`params` is the config at `key`. No file is opened."""
    from official.core.input_reader import InputReader

    signature, seen = inspect.signature(InputReader), list[Any]()

    def note(reader: Any, *args: Any, **kwargs: Any) -> None:
        seen.append((type(reader), signature.bind(*args, **kwargs).arguments))

    nothing, path = tf.data.Dataset.range(0), params.input_path or "unknown"
    with (
        explaining(f"Building the input of {key}"),
        mock.patch.object(InputReader, "__init__", note),
        mock.patch.object(InputReader, "read", lambda *_, **__: nothing),
    ):
        try:
            size = params.global_batch_size or 1
            result = task.build_inputs(params.replace(input_path=path, global_batch_size=size))
        except Exception:
            if not seen:
                raise
            result = None  # It went on to work on the examples.
    if len(seen) != 1 or seen[0][0] is not InputReader or result is not nothing:
        return Reader(obstacle="is not that of one plain InputReader")
    given = seen[0][1]
    found = (why for name, why in _BEYOND_AN_ORDER.items() if given.get(name))
    opener = given.get("dataset_fn", tf.data.TFRecordDataset)
    opener = opener.func if isinstance(opener, functools.partial) else opener
    other_files = None if opener is tf.data.TFRecordDataset else "reads other files than TFRecords"
    if given["params"].input_path != path:
        other_files = "is made from its files by the task"
    decoder, parser, on_batches = map(given.get, ("decoder_fn", "parser_fn", "postprocess_fn"))
    return Reader(decoder, parser, on_batches, next(found, other_files))


def joined(params: Any) -> str:
    """All the patterns of its `input_path`, with commas between."""
    given = params.input_path or ""
    return ",".join(_patterns(given if isinstance(given, str) else ",".join(given)))


def path_of(params: Any, key: str) -> str | None:
    """The same, once each is known to match."""
    for pattern in _patterns(joined(params)):
        try:
            _ = files.is_folder(pattern) or discover.matching(pattern)
        except UserError as error:
            fix = f"It is {key}.input_path: set that in OVERRIDES, or pass --data."
            raise UserError(f"{error.message.removesuffix('Check the path.')}{fix}") from error
    return joined(params) or None


def _patterns(text: str) -> list[str]:
    return [files.absolute(part.strip()) for part in text.split(",") if part.strip()]


def record_files(data: Data, is_one_split: bool, hints: Hints) -> Mapping[str, list[str]] | None:
    """By split, if the data is TFRecords that `pack` did not write."""
    if not isinstance(data, str | os.PathLike) or user_file.names_one(path := os.fspath(data)):
        return None
    if files.is_folder(root := files.absolute(path)):
        if packed.is_packed(root):
            return None
        tree = Tree(root)
        paths = list(filter(foreign.is_record_file, tree.others))
        if len(paths) <= len(tree.images) // 10:
            return None
        foreign.require_all_shards(paths, None, hints)
    else:
        patterns = [root] if files.exists(root) else _patterns(path)
        paths = [match for pattern in patterns for match in discover.matching(pattern)]
        if not foreign.is_record_file(paths[0]):
            return None
        root = discover.common_folder(paths)
        for pattern in patterns:
            foreign.require_all_shards(paths, pattern, hints)
    return {TRAIN: paths} if is_one_split else foreign.by_splits(root, paths)
