"""Parses XML annotation files safely, whatever encoding an editor saved them in."""

from xml.etree.ElementTree import Element, ParseError

import defusedxml
import defusedxml.ElementTree

from data_io.base.errors import BadExample
from data_io.base.limits import MAX_NESTING
from data_io.base.parsing import TOO_DEEP
from data_io.base.text import clean_name
from data_io.storage import files
from data_io.storage.text_files import read_text


def parse_xml(path: str, root_tag: str) -> Element:
    """Returns the root element of a file, with every tag in lower case and without namespace.

    Raises:
        BadExample: If the file is malformed or unsafe, or its root is not `root_tag`.
    """
    try:
        root = _parse_in_any_encoding(path)
    except defusedxml.DefusedXmlException:
        raise BadExample("it declares XML entities, which are not read") from None
    except ParseError as error:
        raise BadExample(f"it is not well-formed XML ({error})") from None
    if _is_too_deep(root):
        raise BadExample(f"it is {TOO_DEEP}")
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != root_tag:
        raise BadExample(f"its root is <{root.tag}>, not <{root_tag}>")
    return root


def child_text(element: Element, child_path: str) -> str:
    """Returns the cleaned text of a descendant such as `size/width`, or "" if there is none."""
    return clean_name(element.findtext(child_path) or "")


def _parse_in_any_encoding(path: str) -> Element:
    try:
        return defusedxml.ElementTree.fromstring(files.read_bytes(path))
    except (ParseError, ValueError, LookupError):
        # Editors save in an encoding that the file does not declare, and expat lacks Asian ones.
        return defusedxml.ElementTree.fromstring(read_text(path).lstrip())


def _is_too_deep(root: Element) -> bool:
    level = [root]
    for _ in range(MAX_NESTING):
        level = [child for element in level for child in element]
    return bool(level)
