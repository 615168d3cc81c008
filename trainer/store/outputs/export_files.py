"""Which files make up a SavedModel export, and reading them while another may take its place."""

import hashlib
import json
import os
import re
from typing import Any

from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2

from data_io.base.errors import UserError
from data_io.storage import files

METADATA = os.path.join("assets.extra", "lockstep.json")
GRAPH, FINGERPRINT = "saved_model.pb", "fingerprint.pb"
VARIABLES = os.path.join("variables", "variables")
INDEX = f"{VARIABLES}.index"
# In the metadata only while `export_bridge` replaces the export, which says what it holds.
REPLACING = "replacing"
_DATA = re.compile(r"variables\.data-\d{5}-of-\d{5}")
_COPY_ATTEMPTS = 20


def own_files(folder: str) -> list[str]:
    """Those that are there, by their names in `folder`. Any other file is the user's."""
    unfinished = _parsed(_read(folder, METADATA)).get(REPLACING, {})
    assets = [os.path.join("assets", os.path.basename(x)) for x in unfinished.get("assets", ())]
    assets += assets_of(_read(folder, GRAPH))
    names = {METADATA, GRAPH, FINGERPRINT, INDEX, *data_files(folder), *assets}
    return sorted(name for name in names if files.exists(os.path.join(folder, name)))


def data_files(folder: str) -> list[str]:
    names = filter(_DATA.fullmatch, files.list_names(os.path.join(folder, "variables")))
    return [os.path.join("variables", name) for name in names]


def assets_of(graph: bytes | None) -> list[str]:
    try:
        model = saved_model_pb2.SavedModel.FromString(graph or b"")
    except DecodeError:
        return []
    names = {asset.filename for meta in model.meta_graphs for asset in meta.asset_file_def}
    return [os.path.join("assets", os.path.basename(name)) for name in sorted(names)]


def graph_digest(graph: bytes) -> str:
    return hashlib.sha256(graph).hexdigest()


def metadata_of(folder: str) -> dict[str, Any]:
    """That of the graph which is in `folder`, with its version. Empty if there is none."""
    return _settled(_parsed(_read(folder, METADATA)), _read(folder, GRAPH))


def copy(folder: str, local: str) -> None:
    """Copies one whole export to this machine, and starts again if it is replaced meanwhile."""
    for _ in range(_COPY_ATTEMPTS):
        files.remove(local)
        contents = _all_but_data(folder)
        copied = [name for name in data_files(folder) if _fetch(folder, name, local)]
        present = [name for name in data_files(folder) if files.exists(os.path.join(folder, name))]
        # The data need not be read twice, since the index holds a checksum of each variable.
        if copied == present and contents == _all_but_data(folder):
            break
    else:
        raise UserError(f"The export {folder} keeps changing. Wait until it is written.")
    metadata = _parsed(contents[METADATA])
    if REPLACING in metadata:
        contents[METADATA] = json.dumps(_settled(metadata, contents[GRAPH])).encode()
    for name, content in contents.items():
        if content is not None:
            files.make_folder(os.path.dirname(os.path.join(local, name)))
            with files.open_binary(os.path.join(local, name), "wb") as file:
                file.write(content)


def _all_but_data(folder: str) -> dict[str, bytes | None]:
    contents = {name: _read(folder, name) for name in (GRAPH, INDEX, METADATA)}
    return contents | {name: _read(folder, name) for name in assets_of(contents[GRAPH])}


def _fetch(folder: str, name: str, local: str) -> bool:
    files.make_folder(os.path.dirname(os.path.join(local, name)))
    try:
        files.fetch(os.path.join(folder, name), os.path.join(local, name))
    except FileNotFoundError:
        return False
    return True


def _read(folder: str, name: str) -> bytes | None:
    try:
        return files.read_bytes(os.path.join(folder, name))
    except (FileNotFoundError, NotADirectoryError):
        return None


def _parsed(content: bytes | None) -> dict[str, Any]:
    """Empty if it is damaged, so that a new export can still take its place."""
    try:
        metadata = json.loads(content or b"{}")
    except (ValueError, RecursionError):
        return {}
    return metadata if isinstance(metadata, dict) else {}


def _settled(metadata: dict[str, Any], graph: bytes | None) -> dict[str, Any]:
    unfinished = metadata.get(REPLACING, {})
    if "new_graph" in unfinished:
        is_new = graph_digest(graph or b"") == unfinished["new_graph"]
        return unfinished["new" if is_new else "old"]
    return {name: value for name, value in metadata.items() if name != REPLACING}
