"""Parses XML annotation files safely, in the encoding that they declare."""

import contextlib
import re
from xml.etree.ElementTree import Element, ParseError

import defusedxml
import defusedxml.ElementTree

from data_io.base.errors import BadExample
from data_io.base.limits import MAX_NESTING
from data_io.base.parsing import TOO_DEEP
from data_io.base.text import clean_name
from data_io.storage import files
from data_io.storage.text_files import read_text

_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding=["'](?!(?i:utf))([\w.-]+)""")


def parse_xml(path: str, root_tag: str) -> Element:
    """Returns the root element of a file, with every tag in lower case and without namespace.

    Raises:
        BadExample: If the file is malformed or unsafe, or its root is not `root_tag`.
    """
    try:
        root = defusedxml.ElementTree.fromstring(_decode(path).lstrip())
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


def _decode(path: str) -> str:
    """Returns the text in the encoding that it declares, or else as any other file's."""
    content = files.read_bytes(path)
    if declaration := _DECLARED_ENCODING.match(content):  # The XML parser lacks the Asian ones.
        with contextlib.suppress(LookupError, ValueError):
            return content.decode(declaration[1].decode())
    return read_text(path)


def _is_too_deep(root: Element) -> bool:
    level = [root]
    for _ in range(MAX_NESTING):
        level = [child for element in level for child in element]
    return bool(level)
