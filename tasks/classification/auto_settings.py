"""What the classifier chooses from the data, where a setting is "auto" or left open."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from data_io.base.console import say
from tasks import sizing

_MIN_SQUARE_SIDE = 16
_MAX_SQUARE_SIDE = 96
_MAJORITY_FRACTION = 0.6  # A class with more of the examples is taken to be the normal one.
_UNEVEN_RATIO = 3  # Of the commonest class to the rarest.


class _AutoValues(NamedTuple):
    usual: Any
    with_majority: Any


# Where most examples are of one class, the others are taken for defects. Those are small, have no
# right way up, and lie at edges that a crop would cut off.
_AUTO_VALUES = {
    "pooling": _AutoValues("mean", "strongest"),
    "min_crop_area": _AutoValues(0.6, 0.95),
    "max_crop_aspect": _AutoValues(1.2, 1.0),
    "flip_vertical": _AutoValues(usual=False, with_majority=True),
    "even_exposure": _AutoValues(usual=False, with_majority=True),
}


def majority_class(counts: Sequence[int] | np.ndarray) -> int | None:
    """Returns the index of the class that is most of the data, if there is one."""
    return int(np.argmax(counts)) if max(counts) > sum(counts) * _MAJORITY_FRACTION else None


def is_uneven(counts: np.ndarray) -> bool:
    """Returns whether the classes differ enough in size to be worth balancing."""
    return counts.max() >= _UNEVEN_RATIO * counts[counts > 0].min()


def choose(setting: str, counts: Sequence[int] | np.ndarray) -> Any:
    """Returns what "auto" means for a setting, given the number of examples of each class."""
    values = _AUTO_VALUES[setting]
    return values.usual if majority_class(counts) is None else values.with_majority


def choose_size(image_sizes: np.ndarray, sides: tuple[int, int] | None) -> int | list[int]:
    """Returns the side of a square input or, given a range of `sides`, a (height, width)."""
    if not sides:
        short_side = np.median(image_sizes.min(axis=1))
        return int(np.clip(short_side, _MIN_SQUARE_SIDE, _MAX_SQUARE_SIDE))
    height, width = sizing.model_size(image_sizes, *sides)
    say(f"Chosen from the data: the model takes {width}x{height} pixels.")
    return [height, width]


def announce_balance(counts: np.ndarray, balance: float) -> None:
    """Tells the user what `balance = "auto"` came to."""
    how = "equally often" if balance else "as often as they occur"
    span = f"{counts[counts > 0].min():,} to {counts.max():,}"
    say(f"Chosen from the data: the classes, of {span} examples, are drawn {how}.")


def announce_choices(task: object, classes: Sequence[str], counts: np.ndarray) -> None:
    """Tells the user what the task's other "auto" settings came to."""
    settings = [name for name in _AUTO_VALUES if getattr(task, name) == "auto"]
    if not settings:
        return
    majority = majority_class(counts)
    subject = "no class" if majority is None else classes[majority]
    choices = ", ".join(f"{name} = {choose(name, counts)!r}" for name in settings)
    say(f"Chosen from the data, since {subject} is most of it: {choices}.")
