"""Names that tabular/ still imports from here."""

from data_io.base.text import normalize_header
from data_io.delimited.rows import BadRowHandler

__all__ = ["BadRowHandler", "normalize_header"]
