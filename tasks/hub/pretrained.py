"""Loads the parts of a pretrained model through KerasHub, by Hugging Face name or from a folder."""

import dataclasses
import functools
import hashlib
import json
import os
import pathlib
import tempfile
import textwrap
from collections.abc import Callable
from typing import Any

import huggingface_hub
import tensorflow as tf

from data_io.base import extras
from data_io.base.errors import UserError


def keras_hub() -> Any:
    """Returns the library, which is optional and slow to import."""
    try:
        import keras_hub as library
    except ImportError as error:
        command = extras.install_command("hub")
        raise UserError(f"This recipe needs KerasHub. Run: {command}") from error
    return library


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A model on the Hugging Face Hub, or a folder in its format or in KerasHub's."""

    name: str

    def backbone(self, **options: Any) -> Any:
        """Builds the network anew, with its weights."""
        return self.load("a backbone", keras_hub().models.Backbone, **options)

    def load(self, description: str, base_class: Any, **options: Any) -> Any:
        """Calls the `from_preset` of a class of KerasHub.

        Raises:
            UserError: If the model cannot be fetched, or has no such part.
        """
        # Without its scheme, KerasHub would look the name up on Kaggle.
        name = self.name.removeprefix("hf://")
        preset = os.path.abspath(name) if os.path.isdir(name) else f"hf://{name}"
        try:
            return base_class.from_preset(preset, **options)
        except Exception as error:  # The hub's client raises its HTTP library's errors too.
            raise UserError(
                f"KerasHub cannot load {description} from '{self.name}': "
                f"{textwrap.shorten(str(error), 200)} Set PRETRAINED to a folder or a Hugging Face "
                "name that suits this recipe, and check the network."
            ) from error

    def file(self, file_name: str) -> pathlib.Path | None:
        """Returns one of the model's files, or None if it has no such file."""
        if os.path.isdir(self.name):
            path = pathlib.Path(self.name, file_name)
            return path if path.exists() else None
        name = self.name.removeprefix("hf://")
        try:
            return pathlib.Path(huggingface_hub.hf_hub_download(name, file_name))
        except Exception as error:  # The hub's client raises its HTTP library's errors too.
            # Its cache notes the files that a model lacks, so this holds without a network too.
            if huggingface_hub.try_to_load_from_cache(name, file_name) is not None:
                return None
            raise UserError(
                f"'{self.name}' is not a folder, and downloading its {file_name} failed "
                f"({type(error).__name__}). Check PRETRAINED and the network."
            ) from error

    def json_file(self, file_name: str) -> dict[str, Any]:
        """Returns the content of such a file. It is empty if there is none."""
        path = self.file(file_name)
        return json.loads(path.read_bytes()) if path else {}


def digest_of_tokenizer(tokenizer: Any) -> str:
    """Returns a digest of a KerasHub tokenizer's settings and vocabulary."""
    settings = {name: value for name, value in tokenizer.get_config().items() if name != "name"}
    settings.pop("dtype", None)
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=sorted).encode())
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_assets(folder)
        for path in sorted(pathlib.Path(folder).iterdir()):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:20]


def in_a_graph(tokenize: Callable[..., Any], column_count: int = 1) -> Callable[..., Any]:
    """Traces a call of a KerasHub tokenizer on batches of text.

    Outside a graph, KerasHub runs other code, which splits some text otherwise.
    """
    signature = [tf.TensorSpec([None], tf.string)] * column_count
    traced = tf.function(functools.partial(tokenize), input_signature=signature)
    traced.get_concrete_function()  # Now, since several threads will call it.
    return traced
