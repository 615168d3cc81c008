"""Mixed precision for the layers of both Keras libraries."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import keras
import tf_keras


@contextlib.contextmanager
def using(precision: str) -> Iterator[None]:
    """Gives `precision` to the layers that are made within it, or that are loaded from a file."""
    with contextlib.ExitStack() as stack:
        for library in (tf_keras, keras):
            stack.callback(library.mixed_precision.set_global_policy, "float32")
            if precision == "float32":
                library.mixed_precision.set_global_policy(precision)
                continue
            library.mixed_precision.set_global_policy(f"mixed_{precision}")
            from_config = _from_config_with_global_policy(library)
            stack.enter_context(mock.patch.object(library.layers.Layer, "from_config", from_config))
        yield


def narrowest(layers: Sequence[Any], requested: str) -> str:
    """The precision in use. A model may set a policy itself, and then needs loss scaling too."""
    in_use = {requested, *(layer.compute_dtype for layer in layers)}
    return next(name for name in ("float16", "bfloat16", requested) if name in in_use)


def _from_config_with_global_policy(library: Any) -> Any:
    """A saved model names float32 for every layer that was built with no policy of its own."""
    original = library.layers.Layer.from_config.__func__

    def from_config(layer_class: type, config: dict[str, Any]) -> Any:
        policy = config.get("dtype")
        name = policy.get("config", {}).get("name") if isinstance(policy, dict) else policy
        if name == "float32" and not issubclass(layer_class, library.layers.InputLayer):
            config = {key: value for key, value in config.items() if key != "dtype"}
        return original(layer_class, config)

    return classmethod(from_config)
