"""The version of a SavedModel export's metadata, and reading that of earlier versions."""

from collections.abc import Collection, Mapping
from typing import Any

from tasks import serving

EXPORT_VERSION = 3


def migrate_export_metadata(
    stored: Mapping[str, Any], output_names: Collection[str]
) -> dict[str, Any]:
    """Turns a SavedModel export's stored metadata, of any version, into today's.

    Today's always names the class that writes the predictions, under `answers`. An export of
    version 1 names none, and one of version 2 may not. The names of its outputs then decide.

    Args:
        stored: The content of the export's `lockstep.json`.
        output_names: The names of the SavedModel's outputs.
    """
    metadata = dict(stored)
    if metadata.get("answers") is None:
        metadata["answers"] = serving.default_answers_location(output_names)
    return metadata
