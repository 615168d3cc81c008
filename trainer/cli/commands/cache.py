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

from trainer.cli.commands import shared

if TYPE_CHECKING:
    from data_io.storage.cache import Entry

_DAY = 24 * 60 * 60


def define_flags(values: shared.Values) -> None:
    shared.switch(values, "prune", "Delete what no command has opened for --days.")
    shared.number(values, "days", "0 deletes it all, also under a job that is running.", 30, 0)
    shared.switch(values, "json", "Print JSON.")


def run(values: shared.Values) -> None:
    from data_io.storage import cache, files

    found = list(cache.entries())
    if values.prune:
        found = [entry for entry in found if time.time() - entry.used_at >= values.days * _DAY]
        for entry in found:
            files.remove(entry.path)
    if values.json:
        print(json.dumps([dataclasses.asdict(entry) for entry in found]))
        return
    size = f"{sum(entry.bytes for entry in found) / 1e6:,.1f} MB"
    where = files.cache_root()
    print(f"Deleted {size} from {where}" if values.prune else f"{where} holds {size}")
    if found:
        print(f"\n{_table(found)}")


def _table(entries: Sequence["Entry"]) -> str:
    from tabulate import tabulate

    from data_io.storage.cache import KINDS

    groups = collections.defaultdict(list)
    for entry in entries:
        groups[KINDS[entry.kind], entry.origin or ""].append(entry)
    rows = [
        (
            sum(entry.bytes for entry in group) / 1e6,
            time.strftime("%Y-%m-%d", time.localtime(max(entry.used_at for entry in group))),
            *what,
        )
        for what, group in groups.items()
    ]
    header = ("MB", "last used", "what", "made from")
    return tabulate(sorted(rows, reverse=True), header, floatfmt=",.1f", disable_numparse=[3])
