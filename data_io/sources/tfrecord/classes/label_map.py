"""Reading the class names in the Object Detection API's `label_map.pbtxt`."""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from data_io.base.errors import UserError
from data_io.base.parsing import too_deep_error
from data_io.storage.text_files import read_text

# The part of that API's StringIntLabelMap message that names the classes.
_DEFINITION = """
name: "label_map.proto"
message_type {
  name: "Item"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "id" number: 2 type: TYPE_INT32 }
  field { name: "display_name" number: 3 type: TYPE_STRING }
}
message_type {
  name: "LabelMap"
  field { name: "item" number: 1 label: LABEL_REPEATED type_name: "Item" }
}
"""


def read(path: str) -> dict[int | str, str]:
    """Returns the name of each label, in rising order of label.

    Raises:
        UserError: If the file is not a label map.
    """
    label_map = _message_class()()
    try:
        text_format.Merge(read_text(path), label_map, allow_unknown_field=True)
    except text_format.ParseError as error:
        raise UserError(f"{path} is not a label map ({error}). Correct that line.") from error
    except RecursionError:
        raise too_deep_error(path) from None
    items = (item for item in label_map.item if item.HasField("id"))
    names = sorted((item.id, item.display_name or item.name) for item in items)
    return {label: name for label, name in names if name}


@functools.cache
def _message_class() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_DEFINITION, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("LabelMap"))
