"""Normalising the names and parsing the numbers that people type."""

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


def parse_number(text: str) -> float:
    """Parses a number that has a decimal point or a decimal comma.

    Raises:
        ValueError: If the text is not a number, or may have a thousands separator.
    """
    if text.isascii() and text.replace(".", "", 1).isdigit():
        return float(text)
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"'{text}' could have a decimal or a thousands comma; use a point or none")
    has_groups_of_three = re.fullmatch(r"-?\d{1,3}([ ,.'\u2019\u202f]\d{3})+([.,]\d+)?", text)
    if has_groups_of_three and not re.fullmatch(r"-?\d+[.,]\d+", text):
        raise ValueError(f"'{text}' has a thousands separator; save the numbers without any")
    if not re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?", text):
        raise ValueError(f"'{text}' is not a number")
    return float(text.replace(",", "."))
