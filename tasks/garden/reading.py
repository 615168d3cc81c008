"""Takes an experiment's input apart: Lockstep reads its files, and calls its decoder and parser."""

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
from data_io.sources.tfrecord import foreign, packed, shard_sets
from data_io.storage import files
from tasks.adapters.errors import as_user_error

MapFunction = Callable[..., Any] | None

# Arguments of Model Garden's InputReader that decide which examples come, which only Lockstep's
# order may do. Each has the words that complete "The experiment's input ...".
_OBSTACLES = {
    "sample_fn": "samples or repeats examples (as repeated_augment does)",
    "filter_fn": "drops some examples",
    "combine_fn": "mixes several data sets",
    "transform_and_batch_fn": "makes its own batches",
}
_IMAGES_PER_RECORD_FILE = 10  # With so many for each, a folder is one of loose images.


@dataclasses.dataclass(frozen=True)
class InputFunctions:
    """The functions that a task hands to Model Garden's InputReader."""

    decoder: MapFunction = None
    parser: MapFunction = None
    postprocess: MapFunction = None  # It takes whole batches.
    obstacle: str | None = None  # Why Lockstep cannot do the reading, if it cannot.

    def parse_record(self, record: tf.Tensor) -> Any:
        """Decodes and parses one serialized record."""
        return call_as_map_does(self.parser, call_as_map_does(self.decoder, record))


def call_as_map_does(function: MapFunction, element: Any) -> Any:
    """Calls a function, if there is one, as `Dataset.map` would: a plain tuple is unpacked."""
    if function is None:
        return element
    arguments = element if type(element) is tuple else (element,)
    with as_user_error("The experiment's decoder or parser"):
        return with_autograph(function)(*arguments)


def capture_input(task: Any, params: Any, key: str) -> InputFunctions:
    """Calls the task's `build_inputs` with InputReader mocked, to get the functions that it passes.

    No file is opened.

    Args:
        task: Model Garden's task.
        params: The config of its training or validation data.
        key: That config's dotted key, for messages.
    """
    from official.core.input_reader import InputReader

    signature = inspect.signature(InputReader)
    reader_classes = []
    arguments: dict[str, Any] = {}

    def fake_init(reader: Any, *args: Any, **kwargs: Any) -> None:
        arguments.update(signature.bind(*args, **kwargs).arguments)
        reader_classes.append(type(reader))

    fake_dataset = tf.data.Dataset.range(0)
    path = params.input_path or "unknown"
    batch_size = params.global_batch_size or 1
    with (
        as_user_error(f"Building the input of {key}"),
        mock.patch.object(InputReader, "__init__", fake_init),
        mock.patch.object(InputReader, "read", lambda *_, **__: fake_dataset),
    ):
        try:
            result = task.build_inputs(
                params.replace(input_path=path, global_batch_size=batch_size)
            )
        except Exception:
            if not reader_classes:
                raise
            result = None  # The task went on to work on the fake dataset's examples.
    if reader_classes != [InputReader] or result is not fake_dataset:
        return InputFunctions(obstacle="is not that of one plain InputReader")
    return InputFunctions(
        decoder=arguments.get("decoder_fn"),
        parser=arguments.get("parser_fn"),
        postprocess=arguments.get("postprocess_fn"),
        obstacle=_find_obstacle(arguments, path),
    )


def _find_obstacle(reader_arguments: Mapping[str, Any], input_path: Any) -> str | None:
    for name, obstacle in _OBSTACLES.items():
        if reader_arguments.get(name):
            return obstacle
    if reader_arguments["params"].input_path != input_path:
        return "is made from its files by the task"
    dataset_class = reader_arguments.get("dataset_fn", tf.data.TFRecordDataset)
    if isinstance(dataset_class, functools.partial):
        dataset_class = dataset_class.func
    if dataset_class is not tf.data.TFRecordDataset:
        return "reads other files than TFRecords"
    return None


def input_path(params: Any) -> str:
    """Returns the patterns of a data config's `input_path`, made absolute and joined by commas."""
    patterns = params.input_path or ""
    if not isinstance(patterns, str):
        patterns = ",".join(patterns)
    return ",".join(_split_patterns(patterns))


def existing_input_path(params: Any, key: str) -> str | None:
    """Returns `input_path(params)`, or None if it is empty.

    Raises:
        UserError: If a pattern matches nothing. The message names the config's dotted `key`.
    """
    path = input_path(params)
    for pattern in _split_patterns(path):
        try:
            if not files.is_folder(pattern):
                discover.matching_files(pattern)
        except UserError as error:
            fix = f"It is {key}.input_path: set that in OVERRIDES, or pass --data."
            raise UserError(f"{error.message.removesuffix('Check the path.')}{fix}") from error
    return path or None


def _split_patterns(text: str) -> list[str]:
    return [files.absolute(pattern.strip()) for pattern in text.split(",") if pattern.strip()]


def native_record_files(
    data: Data, hints: Hints, *, is_one_split: bool
) -> Mapping[str, list[str]] | None:
    """Returns the files of each split if the data is TFRecords that `pack` did not write."""
    if not isinstance(data, str | os.PathLike):
        return None
    path = os.fspath(data)
    if user_file.is_source_file(path):
        return None
    root = files.absolute(path)
    if files.is_folder(root):
        if packed.is_packed(root):
            return None
        tree = Tree(root)
        paths = list(filter(foreign.is_record_file, tree.non_images))
        if len(paths) <= len(tree.images) // _IMAGES_PER_RECORD_FILE:
            return None
        shard_sets.require_all_shards(paths, None, hints)
    else:
        patterns = [root] if files.exists(root) else _split_patterns(path)
        paths = [match for pattern in patterns for match in discover.matching_files(pattern)]
        if not foreign.is_record_file(paths[0]):
            return None
        root = discover.common_folder(paths)
        for pattern in patterns:
            shard_sets.require_all_shards(paths, pattern, hints)
    return {TRAIN: paths} if is_one_split else foreign.group_by_split(root, paths)
