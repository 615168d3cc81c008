"""The differences between two records, in words."""

from collections.abc import Iterator
from typing import Any


def changes(
    before: Any, now: Any, path: tuple[str, ...] = (), wording: str = "was {}, now {}"
) -> Iterator[str]:
    if not (isinstance(before, dict) and isinstance(now, dict)):
        if before != now:
            yield f"{' '.join(path)}: {wording.format(_short(before), _short(now))}"
        return
    # A layer gains settings as Keras does, which is no change to the model.
    is_layer = len(path) > 1 and path[-2] == "layer"
    for name in before | now:
        if not is_layer or (name in before and name in now):
            pair = before.get(name, "absent"), now.get(name, "absent")
            yield from changes(*pair, (*path, name), wording)


def _short(value: Any) -> str:
    text = "present" if isinstance(value, dict) else str(value)
    return text if len(text) < 100 else text[:97] + "..."
