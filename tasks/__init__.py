"""`Task`, its optional protocols, and the shipped tasks. Subclass `Task` for your own model."""

from data_io.pipeline import Batch
from data_io.sequences.options import Buckets, Packing, Tokenization
from tasks.adapters.compiled import from_keras
from tasks.base import Task, without_the_model
from tasks.objectives import MovingAverage, Objective, Weighted
from tasks.protocols import Variant

__all__ = [
    "Batch",
    "Buckets",
    "MovingAverage",
    "Objective",
    "Packing",
    "Task",
    "Tokenization",
    "Variant",
    "Weighted",
    "from_keras",
    "without_the_model",
]
