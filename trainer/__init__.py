"""How a run executes. These names, with `tasks.Task`, are Lockstep's Python API."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

# TensorFlow reads these as it is imported, so import `trainer` first.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# It leaves oneDNN off on some processors, where convolutions are then far slower.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
# It would take nearly all of each GPU's memory, and leave none for `evaluate --continuous`.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
# Its bucket client fetches 64 MiB or more to read any record, unless told to fetch what is asked.
# Lockstep fits its own reads to this variable, so it must not be set once it can have no effect.
if "tensorflow" not in sys.modules:
    os.environ.setdefault("GCS_READ_CACHE_BLOCK_SIZE_MB", "0")

if TYPE_CHECKING:
    from data_io.base.errors import StorageError, UserError
    from data_io.dataset import DataOptions
    from data_io.sources.options import InputOptions
    from data_io.sources.tfrecord.schemas import RecordFields
    from trainer.cluster.strategy import Hardware, connect
    from trainer.engine.hooks.events import After, Event
    from trainer.engine.hooks.plateau import ReduceOnPlateau
    from trainer.jobs.check.checks import check
    from trainer.jobs.evaluate.evaluation import evaluate
    from trainer.jobs.evaluate.loading import load
    from trainer.jobs.export.exporting import export
    from trainer.jobs.predict.dataframe import predict
    from trainer.jobs.rewind.branching import branch
    from trainer.jobs.rewind.replaying import Replay, ReplayedExample, replay
    from trainer.jobs.train.outcome import Outcome
    from trainer.jobs.train.training import train
    from trainer.reporting.dataframe import history
    from trainer.reporting.mlflow_hook import MLflow
    from trainer.settings import Group, Optimization, Settings

__all__ = [
    "After",
    "DataOptions",
    "Event",
    "Group",
    "Hardware",
    "InputOptions",
    "MLflow",
    "Optimization",
    "Outcome",
    "RecordFields",
    "ReduceOnPlateau",
    "Replay",
    "ReplayedExample",
    "Settings",
    "StorageError",
    "UserError",
    "branch",
    "check",
    "connect",
    "evaluate",
    "export",
    "history",
    "load",
    "predict",
    "replay",
    "train",
]

_HOMES = {
    "After": "trainer.engine.hooks.events",
    "DataOptions": "data_io.dataset",
    "Event": "trainer.engine.hooks.events",
    "Group": "trainer.settings",
    "Hardware": "trainer.cluster.strategy",
    "InputOptions": "data_io.sources.options",
    "MLflow": "trainer.reporting.mlflow_hook",
    "Optimization": "trainer.settings",
    "Outcome": "trainer.jobs.train.outcome",
    "RecordFields": "data_io.sources.tfrecord.schemas",
    "ReduceOnPlateau": "trainer.engine.hooks.plateau",
    "Replay": "trainer.jobs.rewind.replaying",
    "ReplayedExample": "trainer.jobs.rewind.replaying",
    "Settings": "trainer.settings",
    "StorageError": "data_io.base.errors",
    "UserError": "data_io.base.errors",
    "branch": "trainer.jobs.rewind.branching",
    "check": "trainer.jobs.check.checks",
    "connect": "trainer.cluster.strategy",
    "evaluate": "trainer.jobs.evaluate.evaluation",
    "export": "trainer.jobs.export.exporting",
    "history": "trainer.reporting.dataframe",
    "load": "trainer.jobs.evaluate.loading",
    "predict": "trainer.jobs.predict.dataframe",
    "replay": "trainer.jobs.rewind.replaying",
    "train": "trainer.jobs.train.training",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `lockstep --help` does not wait for TensorFlow."""
    if name == "testing":
        return importlib.import_module("trainer.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
