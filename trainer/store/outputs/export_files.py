"""Which files make up a SavedModel export, and reading them while another may take their place.

A file's name here is its path within the export's folder.
"""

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
GRAPH = "saved_model.pb"
VARIABLES = os.path.join("variables", "variables")
INDEX = f"{VARIABLES}.index"
# A key that the metadata has only during a replacement. `export_bridge` describes what it holds.
REPLACING = "replacing"
_FINGERPRINT = "fingerprint.pb"
_DATA_FILE = re.compile(r"variables\.data-\d{5}-of-\d{5}")
_COPY_ATTEMPTS = 20


def own_files(folder: str) -> list[str]:
    """Returns the names of the export's files that exist. Any other file is the user's."""
    replacing = _parse_metadata(_read_if_present(folder, METADATA)).get(REPLACING, {})
    assets = [_asset_path(name) for name in replacing.get("assets", ())]
    assets += _assets_in_graph(_read_if_present(folder, GRAPH))
    names = {METADATA, GRAPH, _FINGERPRINT, INDEX, *data_files(folder), *assets}
    return sorted(name for name in names if files.exists(os.path.join(folder, name)))


def data_files(folder: str) -> list[str]:
    """Returns the names of the files that hold the values of variables."""
    names = filter(_DATA_FILE.fullmatch, files.list_names(os.path.join(folder, "variables")))
    return [os.path.join("variables", name) for name in names]


def graph_digest(graph: bytes) -> str:
    """Returns the digest by which the metadata names a graph during a replacement."""
    return hashlib.sha256(graph).hexdigest()


def read_metadata(folder: str) -> dict[str, Any]:
    """Returns the metadata of the graph that is now in `folder`. It is empty if there is none."""
    metadata = _parse_metadata(_read_if_present(folder, METADATA))
    return _metadata_for_graph(metadata, _read_if_present(folder, GRAPH))


def copy(folder: str, destination: str) -> None:
    """Copies one whole export to a local folder, and starts again if it is replaced meanwhile.

    Raises:
        UserError: If the export changes during every attempt.
    """
    for _ in range(_COPY_ATTEMPTS):
        files.remove(destination)
        contents = _read_all_but_data(folder)
        copied = [name for name in data_files(folder) if _try_fetch(folder, name, destination)]
        present = [name for name in data_files(folder) if files.exists(os.path.join(folder, name))]
        # The data need not be read twice, since the index holds a checksum of each variable.
        if copied == present and contents == _read_all_but_data(folder):
            break
    else:
        raise UserError(f"The export {folder} keeps changing. Wait until it is written.")
    metadata = _parse_metadata(contents[METADATA])
    if REPLACING in metadata:
        contents[METADATA] = json.dumps(_metadata_for_graph(metadata, contents[GRAPH])).encode()
    for name, content in contents.items():
        if content is not None:
            path = os.path.join(destination, name)
            files.make_folder(os.path.dirname(path))
            with files.open_binary(path, "wb") as file:
                file.write(content)


def _read_all_but_data(folder: str) -> dict[str, bytes | None]:
    contents = {name: _read_if_present(folder, name) for name in (GRAPH, INDEX, METADATA)}
    for name in _assets_in_graph(contents[GRAPH]):
        contents[name] = _read_if_present(folder, name)
    return contents


def _try_fetch(folder: str, name: str, destination: str) -> bool:
    """Copies one file, and returns False if it has gone."""
    path = os.path.join(destination, name)
    files.make_folder(os.path.dirname(path))
    try:
        files.fetch(os.path.join(folder, name), path)
    except FileNotFoundError:
        return False
    return True


def _read_if_present(folder: str, name: str) -> bytes | None:
    try:
        return files.read_bytes(os.path.join(folder, name))
    except (FileNotFoundError, NotADirectoryError):
        return None


def _assets_in_graph(graph: bytes | None) -> list[str]:
    try:
        model = saved_model_pb2.SavedModel.FromString(graph or b"")
    except DecodeError:
        return []
    names = {asset.filename for meta in model.meta_graphs for asset in meta.asset_file_def}
    return [_asset_path(name) for name in sorted(names)]


def _asset_path(name: str) -> str:
    return os.path.join("assets", os.path.basename(name))


def _parse_metadata(content: bytes | None) -> dict[str, Any]:
    """Parses the metadata. Damaged metadata is empty, so that a new export can still replace it."""
    try:
        metadata = json.loads(content or b"{}")
    except (ValueError, RecursionError):
        return {}
    return metadata if isinstance(metadata, dict) else {}


def _metadata_for_graph(metadata: dict[str, Any], graph: bytes | None) -> dict[str, Any]:
    """Strips a replacement's notes from the metadata, keeping what describes this graph."""
    replacing = metadata.get(REPLACING, {})
    if "new_graph" in replacing:
        is_new = graph_digest(graph or b"") == replacing["new_graph"]
        return replacing["new" if is_new else "old"]
    return {key: value for key, value in metadata.items() if key != REPLACING}
