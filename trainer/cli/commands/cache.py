"""List what the cache holds, or prune it.

Examples:
  lockstep cache
  lockstep cache --prune --days=7
"""

import collections
import dataclasses
import json
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from absl.flags import FlagValues

from trainer.cli import define

if TYPE_CHECKING:
    from data_io.storage.cache import Entry

_SECONDS_PER_DAY = 24 * 60 * 60


def define_flags(flags: FlagValues) -> None:
    define.switch(flags, "prune", "Delete the entries that no command has opened for --days.")
    define.integer(
        flags,
        "days",
        "How long an entry must have been unused for --prune to delete it. 0 deletes everything, "
        "even what a running job is reading.",
        default=30,
        minimum=0,
    )
    define.switch(flags, "json", "Print JSON.")


def run(flags: FlagValues) -> None:
    from data_io.storage import cache, cache_folder, files

    entries = list(cache.entries())
    if flags.prune:
        min_age = flags.days * _SECONDS_PER_DAY
        entries = [entry for entry in entries if time.time() - entry.used_at >= min_age]
        for entry in entries:
            files.remove(entry.path)
    if flags.json:
        print(json.dumps([dataclasses.asdict(entry) for entry in entries]))
        return
    size = f"{_megabytes(entries):,.1f} MB"
    folder = cache_folder.cache_root()
    print(f"Deleted {size} from {folder}" if flags.prune else f"{folder} holds {size}")
    if entries:
        print(f"\n{_format_table(entries)}")


def _megabytes(entries: Sequence["Entry"]) -> float:
    return sum(entry.bytes for entry in entries) / 1e6


def _format_table(entries: Sequence["Entry"]) -> str:
    """Returns a row for each kind of entry and the data that it was made from, largest first."""
    from tabulate import tabulate

    from data_io.storage.cache import KINDS

    groups = collections.defaultdict(list)
    for entry in entries:
        groups[KINDS[entry.kind], entry.origin or ""].append(entry)
    rows = []
    for (kind, origin), group in groups.items():
        last_used = time.localtime(max(entry.used_at for entry in group))
        rows.append((_megabytes(group), time.strftime("%Y-%m-%d", last_used), kind, origin))
    header = ("MB", "last used", "what", "made from")
    return tabulate(sorted(rows, reverse=True), header, floatfmt=",.1f", disable_numparse=[3])
