"""Which of the shipped recipes suits a data set."""

from collections.abc import Iterable

from data_io.schema import BOX_LABEL, MASK, Schema


def recipe_that_draws(schemas: Iterable[Schema]) -> str:
    """Returns the gin file whose task can draw a contact sheet of splits with these schemas."""
    fields = {name for schema in schemas for name in schema.fields}
    if BOX_LABEL in fields:
        return "detect.gin"
    if MASK in fields:
        return "segment.gin"
    return "classify_small.gin"
