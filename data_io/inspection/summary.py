"""What `describe` found, in words."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tabulate

from data_io.base.errors import abridged
from data_io.base.grouping import EXAMPLE
from data_io.base.splits import TRAIN, VALIDATION
from data_io.tabular import profile

_GROUPS_SHOWN, _FILES_SHOWN = 10, 3


def readable(summary: Mapping[str, Any]) -> str:
    lines = [
        line for name, split in summary["splits"].items() for line in _split_lines(name, split)
    ]
    if summary["splits"] and VALIDATION not in summary["splits"]:
        lines.append("There is no validation split, so training holds out a tenth.")
    for role, own in summary.get("files", {}).items():
        more = f" and {own['count'] - _FILES_SHOWN:,} more" * (own["count"] > _FILES_SHOWN)
        lines.append(f"Files that {role}: {abridged(own['paths'][:_FILES_SHOWN])}{more}")
    for kind, title in (
        ("duplicates", "Duplicates within a split"),
        ("leaks", "Leaks between splits"),
    ):
        groups = summary[kind]
        lines.append(f"{title}: {len(groups) or 'none'}")
        for group in groups[:_GROUPS_SHOWN]:
            lines.append("  " + abridged((f"{one['id']} ({one['split']})" for one in group), 4))
        if len(groups) > _GROUPS_SHOWN:
            lines.append("  ... --json lists them all.")
    lines += _lookalike_lines(summary.get("near_duplicates", []))
    if "faults" in summary:
        lines += [
            f"Faults: {len(summary['faults']) or 'none'}",
            *(f"  {x}" for x in summary["faults"]),
        ]
    return "\n".join(lines)


def _lookalike_lines(found: Sequence[Mapping[str, str]]) -> Iterator[str]:
    for split in dict.fromkeys(one["split"] for one in found):
        own = [one for one in found if one["split"] == split]
        others = "others, and holding out may part them" if split == TRAIN else "images of train"
        yield f"Near-duplicates: {len(own):,} images of {split} look like {others}"
        yield from (f"  {one['id']} and {one['like']}" for one in own[:_FILES_SHOWN])
    if found:
        yield (
            "If those show the same part, scores will be too high. Keep them together with "
            f"--group=COLUMN, or with a pattern of their names, as in {EXAMPLE}."
        )


def _split_lines(name: str, split: Mapping[str, Any]) -> Iterator[str]:
    boxes = f", {split['boxes']:,} boxes" if "boxes" in split else ""
    groups = f", in {split['groups']:,} groups" if "groups" in split else ""
    yield f"{name}: {split['examples']:,} examples{boxes}{groups}"
    if "columns" in split:
        yield from _column_lines(split)
        return
    yield "  fields   " + abridged(f"{field} ({kind})" for field, kind in split["fields"].items())
    if counts := split.get("class_counts"):
        yield f"  classes  {len(counts):,}: " + abridged(
            (f"{c} ({n:,})" for c, n in counts.items()), 12
        )
        rarest, commonest = min(counts, key=counts.get), max(counts, key=counts.get)
        if counts[commonest] > 2 * counts[rarest]:
            least, most = (f"{counts[c]:,} of {c}" for c in (rarest, commonest))
            yield f"  balance  from {least} to {most}"
    if names := split.get("mask_classes"):
        yield f"  masks    {abridged(names, 12)}"
    if sizes := split.get("image_sizes"):
        small, large, usual = (
            "{}x{}".format(*sizes[key]) for key in ("smallest", "largest", "commonest")
        )
        yield (
            f"  images   all {usual}"
            if sizes["distinct"] == 1
            else f"  images   {small} to {large}, most often {usual}"
        )
    if shards := split.get("shards"):
        odd = len(shards["too_small"]) + len(shards["too_large"])
        advice = (
            f"; {odd} outside the guide of 100 to 200 MB, which `lockstep pack` meets"
            if odd
            else ""
        )
        size = f"{shards['bytes'] / 1e6:,.1f} MB in all{', compressed' * shards['compressed']}"
        yield f"  shards   {shards['count']}, {size}{advice}"


def _column_lines(split: Mapping[str, Any]) -> Iterator[str]:
    if split["rows_described"] < split["examples"]:
        yield f"  By a sample of {split['rows_described']:,} rows:"
    rows = [
        [name, facts["kind"], f"{facts['gaps']:.1%}" if facts["gaps"] else "none", _values(facts)]
        for name, facts in split["columns"].items()
    ]
    header = ["column", "read as", "gaps", "values"]
    table = tabulate.tabulate(rows, header, "plain", disable_numparse=True)
    yield from (f"  {line}" for line in table.splitlines())
    yield from (f"  {x['fault']}" for x in split["columns"].values() if "fault" in x)
    yield from (f"  {profile.warning(*pair)}" for pair in split.get("giveaways", {}).items())


def _values(facts: Mapping[str, Any]) -> str:
    if "commonest" in facts:
        commonest = ", ".join(f"{x[:24]!r} ({n:,})" for x, n in facts["commonest"].items())
        return f"{facts['distinct']:,}: {commonest}" + ", ..." * (facts["distinct"] > 5)
    points = [facts[name] for name in ("least", "greatest", "median") if name in facts]
    shown = (x if isinstance(x, str) else f"{x:.8g}" for x in points)
    return "{} to {}, median {}".format(*shown) if points else ""
