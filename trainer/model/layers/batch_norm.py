"""BatchNorm that spans the replicas where it can, for layers that a task marks as `auto`."""

from collections.abc import Iterable
from typing import Any

from trainer.internals import keras_layers


def synchronize_marked(layers: Iterable[Any], replica_count: int) -> None:
    """Synchronises the marked layers. One replica gets the same numbers from the fused kernel."""
    for layer in layers:
        if not getattr(layer, "synchronize_if_possible", False):
            continue
        if replica_count > 1:
            layer.synchronized = True
            layer.fused = False
        else:
            keras_layers.drop_bessels_correction(layer)
