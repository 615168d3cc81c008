"""Turns any earlier run.json, and any earlier checkpoint's progress, into today's format.

No other module knows what they held. Each step takes the parsed JSON of one version, and changes it
in place to be of the next. docs/formats.md says what each version holds.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from data_io.hints import SIXTEEN_BITS

Stored = dict[str, Any]

# The `Rules` that differ from a new run's, for a run that began at that version or earlier.
_RULES_UP_TO_VERSION_5 = {"has_virtual_batches": False}
_RULES_UP_TO_VERSION_4: Stored = {
    "settings_kept_from_recipes": ["flip_horizontal", "flip_vertical", "lighting", "even_exposure"],
    "searches_for_ties": False,
    "leaves_out_trained_examples": False,
}
_HINTS_UP_TO_VERSION_4: Stored = {"checks_all_pixels": False}
_RULES_UP_TO_VERSION_2 = {
    "wraps_keras_3_layers": False,
    "refuses_lookup_table_writes": False,
    "starts_at_compiled_loss_scale": False,
    "explicit_defaults_override_compiled_optimizer": False,
    "disabled_adapter_features": ["input_dtypes", "batching_of_pairs", "trainable_check"],
    "has_trust_notes": False,
}
_RULES_OF_VERSION_1 = {
    "holds_out_by_content": False,
    "hint_overrides": {
        "box_frame": "image",
        "pixel_range": list(SIXTEEN_BITS),
        "infers_splits": False,
        "takes_first_layout": True,
        "cross_checks": False,
    },
    "synchronizes_batch_norm": False,
    "seeds_every_random_op": False,
    "tracks_unlisted_variables": False,
    "validates_with_model_loss": False,
    "checks_repeatable_evaluation": False,
    "resumes_with_shipped_recipes": False,
}


def migrate_run_record(record: Stored, version: int) -> None:
    """Brings the content of run.json up to date."""
    # Versions 7 and 8 only add fields, whose defaults are filled in as the record is loaded.
    _migrate(record, version, [_run_from_1, _run_from_2, _run_from_3, _run_from_4, _run_from_5])


def migrate_progress(progress: Stored, version: int) -> None:
    """Brings a checkpoint's `progress` tensor up to date."""
    # Version 5 has the same progress as version 4, and version 6 only adds a field.
    _migrate(progress, version, [_progress_from_1, _progress_from_2, _progress_from_3])


def _migrate(stored: Stored, version: int, steps: Sequence[Callable[[Stored], None]]) -> None:
    if version < 1:
        raise ValueError(f"there is no version {version}")
    for step in steps[version - 1 :]:
        step(stored)


def _run_from_1(record: Stored) -> None:
    period = {name: record[name] for name in ("settings", "total_steps", "monitor", "validation")}
    record["history"] = [{"after": 0, "task": {}, **period}]
    record["features"] = "unknown"
    record["is_legacy"] = True


def _run_from_2(record: Stored) -> None:
    record["first_version"] = 2


def _run_from_3(record: Stored) -> None:
    record["rules"] = {}
    if record.pop("first_version") < 3:
        record["rules"] |= _RULES_UP_TO_VERSION_2
    if record.pop("is_legacy"):
        record["rules"] |= _RULES_OF_VERSION_1


def _run_from_4(record: Stored) -> None:
    rules = record["rules"]
    rules |= _RULES_UP_TO_VERSION_4
    rules["hint_overrides"] = _HINTS_UP_TO_VERSION_4 | rules.get("hint_overrides", {})


def _run_from_5(record: Stored) -> None:
    rules = record["rules"]
    rules |= _RULES_UP_TO_VERSION_5
    kept = rules.get("settings_kept_from_recipes", [])
    rules["settings_kept_from_recipes"] = [*kept, "norm", "head_norm"]


def _progress_from_1(progress: Stored) -> None:
    rank = progress["best_rank"]
    if rank and math.isnan(rank[0]):  # NaN could be the best, and then no score would beat it.
        rank[0] = -math.inf


def _progress_from_2(progress: Stored) -> None:
    progress["kept_steps"] = progress.pop("earlier_bests", [])


def _progress_from_3(progress: Stored) -> None:
    progress["needs_evaluation"] = progress.pop("unscored", False)
    progress["best_criterion"] = progress.pop("yardstick", None)
    progress["stopped_at_length"] = progress.pop("stopped_of", None)
