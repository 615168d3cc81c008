"""Normalising the names that people type."""

import re
import unicodedata


def clean_name(text: str) -> str:
    """Returns one spelling for names that look the same.

    They can differ in invisible spaces, or because macOS stores accents apart from their letters.
    """
    plain_spaces = text.replace("\xa0", " ").replace("\u200b", "")
    return unicodedata.normalize("NFC", plain_spaces).strip()


def loose_spelling(name: str) -> str:
    """Returns a key that ignores slips in typing: case, character width and trailing dots."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def normalize_header(name: str) -> str:
    """Returns a column's name in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())
