"""The second of two passes over a table, which parses the cells and stores each split."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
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
from data_io.tabular.planning import TablePlan, blocks_with_progress
from data_io.tabular.storing import SplitWriter, StoredTexts

_IMAGES_AT_ONCE = 64
_CauseByRow = dict[int, str]  # Why each bad row of a block is skipped.


class TableConverter:
    """Stores one table according to its plan. An instance is used once."""

    def __init__(self, plan: TablePlan, tree: Tree, faults: Faults) -> None:
        """Images that the table names are looked for in `tree`. Bad rows go to `faults`."""
        self._plan = plan
        self._tree = tree
        self._faults = faults
        self._image_stamps: dict[str, Any] = {}
        self._has_bad_images = False
        # These are stored with the table, and raised only if their column is used.
        self._column_faults = {
            name: decision.fault
            for name, decision in plan.decisions.items()
            if decision.fault and not (decision.has_bad_cells and self._skips_bad_rows(name))
        }

    def write(
        self, parts_by_split: Mapping[str, Sequence[TablePart]], folder: str
    ) -> dict[str, Any]:
        """Writes the files of every split into `folder`, and returns their manifest."""
        with contextlib.ExitStack() as stack:
            writers: dict[str, SplitWriter] = {}
            for split, part, block in self._blocks_by_split(parts_by_split):
                if split not in writers:
                    writers[split] = SplitWriter(
                        stack,
                        os.path.join(folder, split),
                        self._plan.schema_for(part),
                        self._plan.float32_columns,
                    )
                self._write_block(block, part, writers[split])
            entries = {
                split: writer.manifest_entry() | {"faults": self._column_faults}
                for split, writer in writers.items()
            }
        decisions = self._plan.decisions.values()
        return {
            "splits": entries,
            "skipped": self._faults.descriptions,
            "notices": [decision.notice for decision in decisions if decision.notice],
            # A bad image may be mended, so None makes the next start convert the table again.
            "images": None if self._has_bad_images else self._image_stamps,
        }

    def _skips_bad_rows(self, column: str) -> bool:
        """Returns whether a bad cell drops its row. A column that the model ignores drops none."""
        trained = self._tree.hints.training_schema
        return self._faults.skip and (trained is None or column in trained.fields)

    def _blocks_by_split(
        self, parts_by_split: Mapping[str, Sequence[TablePart]]
    ) -> Iterator[tuple[str, TablePart, RowBlock]]:
        split_column = self._plan.split_column
        for file_split, parts in parts_by_split.items():
            for part in parts:
                # The first pass has already reported the lines that are not rows.
                for block in blocks_with_progress(part, "Storing", on_bad_row=lambda *_: None):
                    if split_column is None:
                        yield file_split, part, block
                    else:
                        for split, rows in self._divide_by_column(block, split_column):
                            yield split, part, rows

    def _divide_by_column(self, block: RowBlock, column: str) -> Iterator[tuple[str, RowBlock]]:
        codes, texts = Cells(block.columns[column]).texts
        splits = np.array([split_named(text) or "" for text in texts.to_pylist()])[codes]
        for row in np.flatnonzero(splits == "").tolist():
            self._faults.add(block.where(row), f"its '{column}' is not train, validation or test")
        for split in np.unique(splits).tolist():
            if split:
                yield split, block.filter(splits == split)

    def _write_block(self, block: RowBlock, part: TablePart, writer: SplitWriter) -> None:
        columns: dict[str, np.ndarray | StoredTexts] = {}
        bad_rows: _CauseByRow = {}
        for name, field in writer.schema.fields.items():
            cells = Cells(block.columns[name])
            if field.family == "category":
                codes, texts = cells.as_categories(field.kind)
                columns[name] = writer.write_texts(texts).take(codes)
            elif field.family == "image":
                columns[name] = self._write_images(name, cells, block, part, writer, bad_rows)
            else:
                columns[name] = self._parse_column(name, field, cells, bad_rows)
        for row in sorted(bad_rows):
            self._faults.add(block.where(row), bad_rows[row])
        is_good = np.ones(len(block.places), bool)
        is_good[list(bad_rows)] = False
        writer.write_rows(block, columns, is_good)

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
        self,
        name: str,
        cells: Cells,
        block: RowBlock,
        part: TablePart,
        writer: SplitWriter,
        bad_rows: _CauseByRow,
    ) -> StoredTexts:
        """Stores a column of images or of their file names, and adds to `bad_rows`."""
        if cells.family == "image":
            codes = np.arange(len(cells.array))
            values = cells.array
        else:
            codes, values = cells.as_categories("category")

        def load(value: str | bytes | None) -> bytes | BadExample:
            if not value or name in self._column_faults:  # A faulty column cannot be used anyway.
                return b""
            try:
                return self._load_image(value, part)
            except BadExample as cause:
                return cause

        stored = []
        for start in range(0, len(values), _IMAGES_AT_ONCE):
            batch = values[start : start + _IMAGES_AT_ONCE].to_pylist()
            results = list(ordered_map(load, batch))
            for code, result in enumerate(results, start):
                if isinstance(result, BadExample):
                    rows = np.flatnonzero(codes == code).tolist()
                    self._report_bad_image(name, result, block, rows, bad_rows)
            contents = [result if isinstance(result, bytes) else b"" for result in results]
            stored.append(
                writer.write_texts(pa.array(contents, pa.large_binary()), are_images=True)
            )
        return StoredTexts.concatenate(stored).take(codes)

    def _report_bad_image(
        self, name: str, cause: BadExample, block: RowBlock, rows: list[int], bad_rows: _CauseByRow
    ) -> None:
        self._has_bad_images = True
        for row in rows:
            if self._skips_bad_rows(name):
                bad_rows[row] = str(cause)
            else:
                fix = "Fix it, give its folder with --images, or pass --skip_bad."
                self._column_faults.setdefault(name, f"{block.where(row)}: {cause}. {fix}")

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
        return image_files.to_stored_image(content).content
