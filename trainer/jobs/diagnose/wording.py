"""A diagnosis for people, and as a gin file."""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

_GIN_HEADING = (
    "# From `lockstep diagnose`. Pass it as a further --gin_file. The order stays the same."
)


def readable(found: Mapping[str, Any]) -> str:
    return "\n".join(_lines(found))


def _lines(found: Mapping[str, Any]) -> Iterator[str]:
    yield f"\nVerdict: {found['verdict']}, on {found['hardware']}"
    for title, key in (("input alone", "input_"), ("step alone", "compute_"), ("together", "")):
        yield f"  {title:<12}{found[f'{key}examples_per_second']:>12,.0f} examples/s"
    if found["stages"]:
        yield "\nInput, by stage"
    for stage in found["stages"]:
        mark = "  <- the input's bottleneck" if stage["bottleneck"] else ""
        yield f"  {stage['name']:<12}{stage['milliseconds_per_example']:>12.4f} ms/example{mark}"
    yield "\nWhat would help" if found["advice"] else "\nNothing that was tried gains 10%."
    for advice in found["advice"]:
        bound = "" if advice["measured"] else " (a bound, not measured)"
        yield f"  {advice['gain']:.1f}x  {advice['name']}{bound}. {advice['note']}"
        yield f"        {advice['command'] or '--gin_bindings=' + shlex.quote(advice['binding'])}"
    if target := found.get("target"):
        rate, megabytes = target["examples_per_second"], target["megabytes_per_second"]
        storage = "" if megabytes is None else f" and {megabytes:,.0f} MB/s from storage"
        yield f"\nFeeding {rate:,} examples/s takes {target['cores']} cores like these{storage}."


def as_gin(found: Mapping[str, Any]) -> str:
    lines = [_GIN_HEADING]
    lines += [f"{a['binding']}  # {a['gain']:.1f}x" for a in found["advice"] if a["same_results"]]
    return "\n".join(lines) + "\n"


def is_our_gin(content: bytes) -> bool:
    return bool(re.fullmatch(re.escape(_GIN_HEADING).encode() + rb"\n(.*  # [\d.]+x\n)*", content))
