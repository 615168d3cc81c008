"""What is learned. Subclass `Task` to train a model of your own."""

from data_io.pipeline import Batch
from tasks.adapters.compiled import from_keras
from tasks.base import Task, without_the_model
from tasks.objectives import MovingAverage, Objective, Weighted
from tasks.protocols import Variant

__all__ = [
    "Batch",
    "MovingAverage",
    "Objective",
    "Task",
    "Variant",
    "Weighted",
    "from_keras",
    "without_the_model",
]
