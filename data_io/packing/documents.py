"""Text of any size as documents, which are packed into the cache as they are read.

In JSON Lines, each line is a document: a `text`, or a `prompt` and an `answer`. In plain text, a
top-level heading starts a document. Text without headings is cut between paragraphs.
"""

import collections
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from data_io.base.console import progress
from data_io.base.errors import BadExample, Faults, UserError, abridged
from data_io.packing import cached
from data_io.schema import ID, Field, Schema
from data_io.sources import lines
from data_io.sources.source import Source
from data_io.sources.tfrecord import packed
from data_io.sources.tfrecord.examples import Values
from data_io.storage import files
from data_io.storage.text_files import read_json_lines, read_numbered_lines

PROMPT = "prompt"  # Empty, unless the text is an answer.
TEXT = "text"
_ANSWER_KEYS = ("answer", "completion", "response", TEXT)
_SCHEMA = Schema({name: Field("string", key=name) for name in (ID, PROMPT, TEXT)})
_HEADING = re.compile(r" ?= [^=].* = *|# \S.*")  # As in WikiText, and in Markdown.
# After so many characters, a document ends at the next empty line, or at the next line of any kind.
_LIMITS_WITHOUT_HEADINGS = (4_000, 16_000)
_LIMITS_WITH_HEADINGS = (1_000_000, 2_000_000)
_SHARD_BYTES = (16 << 20, 32 << 20)


class _Document(NamedTuple):
    where: str
    prompt: str
    text: str


def open_documents(
    root: str, paths: Sequence[str], faults: Faults, encoding: str | None
) -> dict[str, Source]:
    """Returns a source for each split, with the fields `id`, `prompt` and `text`.

    Raises:
        UserError: If a file is not text, or none has a document.
    """
    paths_by_split = collections.defaultdict(list)
    for path, split in lines.split_of_each(root, paths).items():
        paths_by_split[split].append(path)
    found = Faults(faults.skip, faults.budget)

    def records(split: str) -> Iterator[tuple[bytes, Values]]:
        for path in progress(paths_by_split[split], f"Reading {split}", len(paths), "files"):
            is_json = path.lower().endswith(lines.JSON_EXTENSIONS)
            for where, prompt, text in _of_json_lines(path, found) if is_json else _of_text(path):
                texts = {ID: where.removeprefix(os.path.join(root, "")), PROMPT: prompt, TEXT: text}
                try:
                    yield packed.to_record(
                        {k: [v.encode(errors="replace")] for k, v in texts.items()}
                    )
                except BadExample as cause:
                    found.add(where, cause)

    def write(folder: str) -> None:
        with packed.packing_into(folder) as manifest:
            for split, split_paths in paths_by_split.items():
                most = sum(files.stamp(path).size for path in split_paths)
                entry = packed.write_split(
                    folder, split, _SCHEMA, records(split), most, _SHARD_BYTES
                )
                if entry["examples"]:
                    manifest["splits"][split] = entry
            manifest["skipped"] = found.descriptions

    key = [root, [[path, *files.stamp(path)] for path in paths], encoding, faults.skip]
    sources, manifest = cached.open_or_pack("documents", key, write, origin=paths[0])
    faults.add_all(manifest["skipped"], sum(map(len, sources.values())), "documents")
    faults.check_budget(sum(map(len, sources.values())))
    if not sources:
        raise UserError(f"{paths[0]} holds no text. Point at other data.")
    return dict(sources)


def _of_json_lines(path: str, faults: Faults) -> Iterator[_Document]:
    for where, values in read_json_lines(path, faults.add):
        by_key = {key.lower(): value for key, value in values.items()}
        if PROMPT in by_key:
            answers = (by_key[key] for key in _ANSWER_KEYS if key in by_key)
            prompt, text = by_key[PROMPT], next(answers, None)
        else:
            prompt, text = "", by_key.get(TEXT)
        if not (isinstance(prompt, str) and isinstance(text, str)):
            cause = "it needs a 'text', or a 'prompt' and an 'answer', as strings"
            faults.add(where, f"{cause}, and has {abridged(values)}")
        elif prompt or text.strip():
            yield _Document(where, prompt, text)


def _of_text(path: str) -> Iterator[_Document]:
    soft_limit, hard_limit = _LIMITS_WITHOUT_HEADINGS
    kept: list[str] = []
    first_number = size = 0
    was_empty = True
    for number, line in read_numbered_lines(path):
        is_empty = not line.strip()
        # WikiText also has lines such as ` = Goals ; A = `, but within paragraphs.
        is_heading = was_empty and bool(_HEADING.fullmatch(line))
        if kept and (is_heading or size > (soft_limit if is_empty else hard_limit)):
            yield _Document(f"{path}, line {first_number}", "", "\n".join(kept).rstrip())
            kept, size = [], 0
        if is_heading:
            soft_limit, hard_limit = _LIMITS_WITH_HEADINGS
        if not kept:
            first_number = number
        if kept or not is_empty:
            kept.append(line)
            size += len(line)
        was_empty = is_empty
    if kept:
        yield _Document(f"{path}, line {first_number}", "", "\n".join(kept).rstrip())
