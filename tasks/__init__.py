"""What is learned. Subclass `Task` to train a model of your own."""

from tasks.base import Task

__all__ = ["Task"]
