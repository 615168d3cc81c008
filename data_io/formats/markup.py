"""XML files as editors save them, with tags in lower case."""

from xml.etree.ElementTree import Element, ParseError

import defusedxml
import defusedxml.ElementTree

from data_io.base.errors import BadExample
from data_io.base.limits import MAX_NESTING
from data_io.base.text import TOO_DEEP, clean
from data_io.storage import files
from data_io.storage.text_files import read_text


def parse(path: str, tag: str) -> Element:
    try:
        root = _root(path)
    except defusedxml.DefusedXmlException:
        raise BadExample("it declares XML entities, which are not read") from None
    except ParseError as error:
        raise BadExample(f"it is not well-formed XML ({error})") from None
    level = [root]
    for _ in range(MAX_NESTING):
        level = [child for element in level for child in element]
    if level:
        raise BadExample(f"it is {TOO_DEEP}")
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != tag:
        raise BadExample(f"its root is <{root.tag}>, not <{tag}>")
    return root


def _root(path: str) -> Element:
    try:
        return defusedxml.ElementTree.fromstring(files.read_bytes(path))
    except (ParseError, ValueError, LookupError):
        # Editors save in an encoding that the file does not declare, and expat lacks Asian ones.
        return defusedxml.ElementTree.fromstring(read_text(path).lstrip())


def text_of(element: Element, path: str) -> str:
    return clean(element.findtext(path) or "")
