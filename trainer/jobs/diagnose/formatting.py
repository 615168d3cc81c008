"""Writing out what `diagnose` returns: as text for people, and as a gin file."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_GIN_HEADING = (
    "# From `lockstep diagnose`. Pass it as a further --gin_file. The order stays the same."
)
_RATE_KEYS = {
    "input alone": "input_examples_per_second",
    "step alone": "compute_examples_per_second",
    "together": "examples_per_second",
}


def format_diagnosis(diagnosis: Mapping[str, Any]) -> str:
    """The text that `lockstep diagnose` prints."""
    lines = [f"\nVerdict: {diagnosis['verdict']}, on {diagnosis['hardware']}"]
    for title, key in _RATE_KEYS.items():
        lines.append(f"  {title:<12}{diagnosis[key]:>12,.0f} examples/s")
    lines += _stage_lines(diagnosis["stages"])
    lines += _advice_lines(diagnosis["advice"])
    if target := diagnosis.get("target"):
        lines.append(_target_line(target))
    return "\n".join(lines)


def _stage_lines(stages: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if stages:
        yield "\nInput, by stage"
    for stage in stages:
        mark = "  <- the input's bottleneck" if stage["bottleneck"] else ""
        yield f"  {stage['name']:<12}{stage['milliseconds_per_example']:>12.4f} ms/example{mark}"


def _advice_lines(advice: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    yield "\nWhat would help" if advice else "\nNothing that was tried gains 10%."
    for remedy in advice:
        caveat = "" if remedy["measured"] else " (a bound, not measured)"
        how = remedy["command"] or f"--gin_bindings={shlex.quote(remedy['binding'])}"
        yield f"  {remedy['gain']:.1f}x  {remedy['name']}{caveat}. {remedy['note']}"
        yield f"        {how}"


def _target_line(target: Mapping[str, Any]) -> str:
    rate = target["examples_per_second"]
    megabytes = target["megabytes_per_second"]
    storage = "" if megabytes is None else f" and {megabytes:,.0f} MB/s from storage"
    cores = "1 core like these" if target["cores"] == 1 else f"{target['cores']} cores like these"
    return f"\nFeeding {rate:,} examples/s takes {cores}{storage}."


def format_gin_file(diagnosis: Mapping[str, Any]) -> str:
    """A gin file with the bindings of the remedies that leave a run's results as they are."""
    lines = [_GIN_HEADING]
    for remedy in diagnosis["advice"]:
        if remedy["same_results"]:
            lines.append(f"{remedy['binding']}  # {remedy['gain']:.1f}x")
    return "\n".join(lines) + "\n"


def is_diagnosis_gin_file(content: bytes) -> bool:
    """Whether `format_gin_file` made this file, and nobody has added to it since."""
    pattern = re.escape(_GIN_HEADING).encode() + rb"\n(.*  # [\d.]+x\n)*"
    return re.fullmatch(pattern, content) is not None
