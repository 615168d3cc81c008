"""Converts a table into the files that `TableSource` reads, as a rule in one pass."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from data_io.base.errors import BadExample, Faults
from data_io.base.parallel import ordered_map
from data_io.base.splits import split_named
from data_io.formats.tree import Tree
from data_io.images import depth, image_files
from data_io.schema import Field
from data_io.storage import files
from data_io.tabular.cells import Cells
from data_io.tabular.column_kinds import describe_bad_cell
from data_io.tabular.parts import RowBlock, TablePart
from data_io.tabular.planning import CellBlock, TablePlan, TablePlanner
from data_io.tabular.storing import SplitWriter, StoredTexts, TextWriter

_IMAGES_AT_ONCE = 64
_CauseByRow = dict[int, str]  # Why each bad row of a block is skipped.


def convert_table(
    parts_by_split: Mapping[str, Sequence[TablePart]],
    tree: Tree,
    folder: str,
    skip_bad: bool,
    use_split_column: bool,
) -> dict[str, Any]:
    """Writes the files of every split into `folder`, and returns their manifest.

    The table is stored as its first block suggests, while all of it is studied. Only if the whole
    table then calls for another plan is it read again. `use_split_column` lets a column give the
    splits, where the files' names do not.

    Raises:
        UserError: If a flag names a column that the table lacks, or a file is damaged.
    """
    planner = TablePlanner(parts_by_split, tree.hints)
    bad_lines = Faults(skip=skip_bad)
    blocks = map(planner.study, planner.read(bad_lines.add))
    first_blocks = list(itertools.islice(blocks, 1))
    first_plan = planner.plan(use_split_column)
    writer = _TableWriter(first_plan, tree, skip_bad)
    writer.write(itertools.chain(first_blocks, blocks), folder)
    plan = planner.plan(use_split_column)
    if plan.storage() != first_plan.storage():
        writer = _TableWriter(plan, tree, skip_bad)
        writer.write(planner.read(on_bad_row=lambda *_: None), folder)
    return writer.manifest(plan, bad_lines.descriptions)


class _TableWriter:
    """Stores one table according to a plan. An instance is used once."""

    def __init__(self, plan: TablePlan, tree: Tree, skip_bad: bool) -> None:
        self._plan = plan
        self._tree = tree
        self._faults = Faults(skip=skip_bad)
        self._writers: dict[str, SplitWriter] = {}
        self._image_stamps: dict[str, Any] = {}
        self._image_faults: dict[str, str] = {}
        self._has_bad_images = False

    def write(self, blocks: Iterable[CellBlock], folder: str) -> None:
        with contextlib.ExitStack() as stack:
            texts = TextWriter(stack, folder)
            for block in blocks:
                schema = self._plan.schema_of(block.part.names)
                rows_by_split = self._rows_by_split(block)
                columns, is_good = self._convert(block, schema.fields, texts)
                for split, rows in rows_by_split.items():
                    if split not in self._writers:
                        prefix = os.path.join(folder, split)
                        narrow_columns = self._plan.narrow_columns
                        self._writers[split] = SplitWriter(stack, prefix, schema, narrow_columns)
                    self._writers[split].write_rows(block.rows, columns, rows, is_good)

    def manifest(self, plan: TablePlan, bad_lines: list[str]) -> dict[str, Any]:
        """Describes the files. `plan` is that of the whole table, and must store it alike."""
        decisions = plan.decisions
        # These are stored with the table, and raised only if their column is used.
        column_faults = self._image_faults | {
            name: decision.fault
            for name, decision in decisions.items()
            if decision.fault and not (decision.has_bad_cells and self._skips_bad_rows(name))
        }
        return {
            "splits": {
                split: writer.manifest_entry(plan.schema_of(writer.schema.fields))
                for split, writer in self._writers.items()
            },
            "faults": column_faults,
            "doubts": {name: each.doubt for name, each in decisions.items() if each.doubt},
            "skipped": bad_lines + self._faults.descriptions,
            "notices": [decision.notice for decision in decisions.values() if decision.notice],
            # A bad image may be mended, so None makes the next start convert the table again.
            "images": None if self._has_bad_images else self._image_stamps,
        }

    def _skips_bad_rows(self, column: str) -> bool:
        """Returns whether a bad cell drops its row. A column that the model ignores drops none."""
        trained = self._tree.hints.training_schema
        return self._faults.skip and (trained is None or column in trained.fields)

    def _rows_by_split(self, block: CellBlock) -> dict[str, np.ndarray]:
        column = self._plan.split_column
        if column is None:
            return {block.split: np.arange(len(block.rows.places))}
        codes, texts = block.cells[column].texts
        splits = np.array([split_named(text) or "" for text in texts.to_pylist()])
        rows = {split: np.flatnonzero((splits == split)[codes]) for split in sorted(set(splits))}
        cause = f"its '{column}' is not train, validation or test"
        for row in map(int, rows.pop("", ())):
            self._faults.add(block.rows.where(row), cause)
        return {str(split): split_rows for split, split_rows in rows.items()}

    def _convert(
        self, block: CellBlock, fields: Mapping[str, Field], texts: TextWriter
    ) -> tuple[dict[str, np.ndarray | StoredTexts], np.ndarray]:
        """Returns the values of each column, and whether each row is good."""
        columns: dict[str, np.ndarray | StoredTexts] = {}
        bad_rows: _CauseByRow = {}
        for name, field in fields.items():
            cells = block.cells[name]
            if field.family == "category":
                codes, values = cells.as_categories(field)
                columns[name] = StoredTexts(texts.count, codes, texts.write(values))
            elif field.family == "image":
                columns[name] = self._write_images(name, block, texts, bad_rows)
            else:
                columns[name] = self._parse_column(name, field, cells, bad_rows)
        for row in sorted(bad_rows):
            self._faults.add(block.rows.where(row), bad_rows[row])
        is_good = np.ones(len(block.rows.places), bool)
        is_good[list(bad_rows)] = False
        return columns, is_good

    def _parse_column(
        self, name: str, field: Field, cells: Cells, bad_rows: _CauseByRow
    ) -> np.ndarray:
        """Returns the values of a numeric or list column, and adds to `bad_rows`."""
        numbers = cells.as_numbers(field.kind)  # For lists, these are the lengths.
        if self._plan.decisions[name].has_bad_cells and self._skips_bad_rows(name):
            is_bad = numbers != field.shape[0] if field.shape else np.isnan(numbers)
            for row in np.flatnonzero(is_bad & ~cells.is_missing).tolist():
                bad_rows[row] = describe_bad_cell(name, cells.text(row), field)
        return cells.as_lists(field.shape[0] or 0) if field.shape else numbers

    def _write_images(
        self, name: str, block: CellBlock, texts: TextWriter, bad_rows: _CauseByRow
    ) -> StoredTexts:
        """Stores a column of images or of their file names, and adds to `bad_rows`."""
        cells = block.cells[name]
        if cells.family == "image":
            codes = np.arange(len(cells.array))
            values = cells.array
        else:
            codes, values = cells.as_categories(Field("string", kind="category"))

        def load(value: str | bytes | None) -> bytes | BadExample:
            if not value or name in self._image_faults:  # A faulty column cannot be used anyway.
                return b""
            try:
                return self._load_image(value, block.part)
            except BadExample as cause:
                return cause

        first_number = texts.count
        digests = []
        sizes: list[int] = []
        for start in range(0, len(values), _IMAGES_AT_ONCE):
            batch = values[start : start + _IMAGES_AT_ONCE].to_pylist()
            results = list(ordered_map(load, batch))
            for code, result in enumerate(results, start):
                if isinstance(result, BadExample):
                    rows = np.flatnonzero(codes == code).tolist()
                    self._report_bad_image(name, result, block.rows, rows, bad_rows)
            contents = [result if isinstance(result, bytes) else b"" for result in results]
            digests.append(texts.write(pa.array(contents, pa.large_binary())))
            sizes += map(len, contents)
        return StoredTexts(first_number, codes, np.concatenate(digests), np.array(sizes))

    def _report_bad_image(
        self, name: str, cause: BadExample, block: RowBlock, rows: list[int], bad_rows: _CauseByRow
    ) -> None:
        self._has_bad_images = True
        for row in rows:
            if self._skips_bad_rows(name):
                bad_rows[row] = str(cause)
            else:
                fix = "Fix it, give its folder with --images, or pass --skip_bad."
                self._image_faults.setdefault(name, f"{block.where(row)}: {cause}. {fix}")

    def _load_image(self, name_or_content: str | bytes, part: TablePart) -> bytes:
        if isinstance(name_or_content, str):
            beside = part.label if part.is_file else None
            path = self._tree.find_image(name_or_content, beside=beside)
            stamp = files.stamp(path)
            content = image_files.read_image_file(path)
            self._image_stamps[path] = stamp
        else:
            content = name_or_content
        if depth.high_depth_values(content) is not None:
            raise BadExample("its image has more than 8 bits, which a table's may not")
        stored = image_files.to_stored_image(content)
        if self._tree.hints.checks_all_pixels and not self._tree.hints.is_other_data:
            image_files.require_one_picture(content)
        return stored.content
