"""Formatting the summary from `describe` as the text that `inspect` prints."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tabulate

from data_io.base.errors import abridged
from data_io.base.grouping import EXAMPLE_FLAG
from data_io.base.splits import TRAIN, VALIDATION
from data_io.tabular import profile

_GROUPS_SHOWN = 10
_EXAMPLES_SHOWN_PER_GROUP = 4
_FILES_SHOWN = 3
_CLASSES_SHOWN = 12
_COMMONEST_VALUES = 5  # As many as a column's profile lists.
_CHARACTERS_SHOWN_PER_VALUE = 24


def format_summary(summary: Mapping[str, Any]) -> str:
    """Returns as text what `inspect --json` would print as JSON."""
    lines: list[str] = []
    for name, split in summary["splits"].items():
        lines += _split_lines(name, split)
    if summary["splits"] and VALIDATION not in summary["splits"]:
        lines.append("There is no validation split, so training holds out a tenth.")
    lines += _file_lines(summary.get("files", {}))
    lines += _equal_example_lines("Duplicates within a split", summary["duplicates"])
    lines += _equal_example_lines("Leaks between splits", summary["leaks"])
    lines += _near_duplicate_lines(summary.get("near_duplicates", []))
    if "faults" in summary:
        lines.append(f"Faults: {len(summary['faults']) or 'none'}")
        lines += [f"  {fault}" for fault in summary["faults"]]
    return "\n".join(lines)


def _file_lines(files_by_role: Mapping[str, Any]) -> Iterator[str]:
    for role, files in files_by_role.items():
        line = f"Files that {role}: {abridged(files['paths'][:_FILES_SHOWN])}"
        if files["count"] > _FILES_SHOWN:
            line += f" and {files['count'] - _FILES_SHOWN:,} more"
        yield line


def _equal_example_lines(title: str, groups: Sequence[Any]) -> Iterator[str]:
    yield f"{title}: {len(groups) or 'none'}"
    for group in groups[:_GROUPS_SHOWN]:
        names = [f"{example['id']} ({example['split']})" for example in group]
        yield f"  {abridged(names, _EXAMPLES_SHOWN_PER_GROUP)}"
    if len(groups) > _GROUPS_SHOWN:
        yield "  ... --json lists them all."


def _near_duplicate_lines(pairs: Sequence[Mapping[str, str]]) -> Iterator[str]:
    for split in dict.fromkeys(pair["split"] for pair in pairs):
        split_pairs = [pair for pair in pairs if pair["split"] == split]
        others = (
            "others, and a holdout keeps them together" if split == TRAIN else "images of train"
        )
        yield f"Near-duplicates: {len(split_pairs):,} images of {split} look like {others}"
        for pair in split_pairs[:_FILES_SHOWN]:
            yield f"  {pair['id']} and {pair['like']}"
    if pairs:
        yield (
            "If the same part lies in two splits, scores are too high. To name each image's part, "
            f"pass --group=COLUMN, or a pattern of the files' names, as in {EXAMPLE_FLAG}."
        )


def _split_lines(name: str, split: Mapping[str, Any]) -> Iterator[str]:
    boxes = f", {split['boxes']:,} boxes" if "boxes" in split else ""
    groups = f", in {split['groups']:,} groups" if "groups" in split else ""
    yield f"{name}: {split['examples']:,} examples{boxes}{groups}"
    if "columns" in split:
        yield from _column_lines(split)
        return
    fields = [f"{field} ({kind})" for field, kind in split["fields"].items()]
    yield f"  fields   {abridged(fields)}"
    if class_counts := split.get("class_counts"):
        yield from _class_lines(class_counts)
    if mask_classes := split.get("mask_classes"):
        yield f"  masks    {abridged(mask_classes, _CLASSES_SHOWN)}"
    if image_sizes := split.get("image_sizes"):
        yield f"  images   {_format_image_sizes(image_sizes)}"
    if shards := split.get("shards"):
        yield f"  shards   {_format_shards(shards)}"


def _class_lines(counts: Mapping[str, int]) -> Iterator[str]:
    classes = [f"{name} ({count:,})" for name, count in counts.items()]
    yield f"  classes  {len(counts):,}: {abridged(classes, _CLASSES_SHOWN)}"
    rarest = min(counts, key=lambda name: counts[name])
    commonest = max(counts, key=lambda name: counts[name])
    if counts[commonest] > 2 * counts[rarest]:
        yield (
            f"  balance  from {counts[rarest]:,} of {rarest} "
            f"to {counts[commonest]:,} of {commonest}"
        )


def _format_image_sizes(sizes: Mapping[str, Any]) -> str:
    def size(key: str) -> str:
        width, height = sizes[key]
        return f"{width}x{height}"

    if sizes["distinct"] == 1:
        return f"all {size('commonest')}"
    return f"{size('smallest')} to {size('largest')}, most often {size('commonest')}"


def _format_shards(shards: Mapping[str, Any]) -> str:
    text = f"{shards['count']}, {shards['bytes'] / 1e6:,.1f} MB in all"
    if shards["compressed"]:
        text += ", compressed"
    if outside_guide := len(shards["too_small"]) + len(shards["too_large"]):
        text += f"; {outside_guide} outside the guide of 100 to 200 MB, which `lockstep pack` meets"
    return text


def _column_lines(split: Mapping[str, Any]) -> Iterator[str]:
    if split["rows_described"] < split["examples"]:
        yield f"  By a sample of {split['rows_described']:,} rows:"
    rows = []
    for name, column in split["columns"].items():
        missing = f"{column['gaps']:.1%}" if column["gaps"] else "none"
        rows.append([name, column["kind"], missing, _format_values(column)])
    header = ["column", "read as", "gaps", "values"]
    for line in tabulate.tabulate(rows, header, "plain", disable_numparse=True).splitlines():
        yield f"  {line}"
    for column in split["columns"].values():
        if "fault" in column:
            yield f"  {column['fault']}"
    for name, evidence in split.get("giveaways", {}).items():
        yield f"  {profile.leak_warning(name, evidence)}"


def _format_values(column: Mapping[str, Any]) -> str:
    if "commonest" in column:
        values = [
            f"{value[:_CHARACTERS_SHOWN_PER_VALUE]!r} ({count:,})"
            for value, count in column["commonest"].items()
        ]
        ellipsis = ", ..." if column["distinct"] > _COMMONEST_VALUES else ""
        return f"{column['distinct']:,}: {', '.join(values)}{ellipsis}"
    if "median" not in column:
        return ""

    def statistic(key: str) -> str:
        value = column[key]
        return value if isinstance(value, str) else f"{value:.8g}"

    return f"{statistic('least')} to {statistic('greatest')}, median {statistic('median')}"
