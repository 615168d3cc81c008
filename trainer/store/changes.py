"""Describes the differences between two JSON records, for messages."""

from collections.abc import Iterator
from typing import Any

_MAX_VALUE_LENGTH = 100


def describe_changes(
    before: Any, now: Any, path: tuple[str, ...] = (), wording: str = "was {}, now {}"
) -> Iterator[str]:
    """Yields a line for each value that differs, such as `optimization warmup: was 0, now 5`.

    Args:
        before: The earlier record.
        now: The later one.
        path: The keys that lead to both, with which each line starts.
        wording: A format for the two values.
    """
    if not (isinstance(before, dict) and isinstance(now, dict)):
        if before != now:
            yield f"{' '.join(path)}: {wording.format(_abbreviate(before), _abbreviate(now))}"
        return
    # A layer gains settings with new versions of Keras, which is no change to the model.
    ignores_new_keys = len(path) > 1 and path[-2] == "layer"
    for key in before | now:
        if ignores_new_keys and (key not in before or key not in now):
            continue
        yield from describe_changes(
            before.get(key, "absent"), now.get(key, "absent"), (*path, key), wording
        )


def _abbreviate(value: Any) -> str:
    text = "present" if isinstance(value, dict) else str(value)
    return text if len(text) < _MAX_VALUE_LENGTH else text[: _MAX_VALUE_LENGTH - 3] + "..."
