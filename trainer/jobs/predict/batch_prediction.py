"""Turning a batch of inputs into finished rows, by the journal, the model and `Answers`."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import tensorflow as tf

from data_io.base.errors import Faults
from data_io.input_batches import Input, InputBatch
from tasks.exhibits import Answers, Row
from trainer.jobs.predict import pictures, prediction_tables
from trainer.jobs.predict.predictor import Predictor
from trainer.metric_values import to_strict_json
from trainer.store.outputs import unfinished
from trainer.store.outputs.unfinished import RowJournal

_Outputs = Mapping[str, np.ndarray]
_Rows = tuple[np.ndarray, pa.Table]  # Places in a batch, and a finished row for each.


class PredictedBatch(NamedTuple):
    """What the journal and the model have for a batch."""

    inputs: InputBatch
    keys: np.ndarray
    earlier_rows: list[_Rows]
    # For the other places. An input that the model refused has None.
    outputs: list[tuple[np.ndarray, _Outputs | None]]


@dataclasses.dataclass(kw_only=True)
class BatchPrediction:
    """Adds batches' rows to a journal. The options are those of `PredictionJob`."""

    model: Predictor
    journal: RowJournal
    faults: Faults
    all_outputs: bool
    draw: str | None
    masks: str | None
    reused_count: int = 0  # How many rows so far were an earlier command's.

    def predict(self, batch: InputBatch) -> PredictedBatch:
        """Runs the model on the inputs that have no row yet. Any thread may call it."""
        tensors = batch.tensors(self.model.specs)
        # A picture is named after its index, so a row that has moved is made again.
        keys = unfinished.keys_of(batch, tensors, with_indexes=bool(self.draw or self.masks))
        earlier_rows = self.journal.find(keys)
        places = np.arange(len(batch))
        for found, _ in earlier_rows:
            places = np.setdiff1d(places, found)
        outputs = list(self._predict_some(tensors, places, len(batch)))
        return PredictedBatch(batch, keys, earlier_rows, outputs)

    def _predict_some(
        self, tensors: Mapping[str, tf.Tensor], places: np.ndarray, batch_size: int
    ) -> Iterator[tuple[np.ndarray, _Outputs | None]]:
        """Halves a batch that the model refuses, until it has found the bad inputs."""
        if not len(places):
            return
        chosen = tensors
        if len(places) < batch_size:
            chosen = {name: tf.gather(values, places) for name, values in tensors.items()}
        outputs = self.model.predict(chosen)
        if outputs is not None or len(places) == 1:
            yield places, outputs
            return
        for half in np.array_split(places, 2):
            yield from self._predict_some(tensors, half, batch_size)

    def finish(self, predicted: PredictedBatch) -> None:
        """Adds the rows to the journal. Call it in order, and in one thread, for users' code."""
        pieces = list(predicted.earlier_rows)
        self.reused_count += sum(len(places) for places, _ in pieces)
        for places, outputs in predicted.outputs:
            is_whole = len(places) == len(predicted.inputs)
            inputs = predicted.inputs if is_whole else predicted.inputs[places]
            if outputs is None:
                self._add_faults(inputs.ids, "TensorFlow cannot decode or preprocess it")
                continue
            is_good, table = self._to_table(inputs, outputs)
            self._add_faults(
                inputs.ids[~is_good], "the model's answer to it is not a finite number"
            )
            if len(table):
                pieces.append((places[is_good], table))
        if not pieces:
            return
        places = np.concatenate([places for places, _ in pieces])
        table = pa.concat_tables([table for _, table in pieces], promote_options="permissive")
        if len(pieces) > 1:
            table = table.take(np.argsort(places))
        self.journal.append(predicted.keys[np.sort(places)], table)

    def _add_faults(self, ids: np.ndarray, cause: str) -> None:
        for name in ids.tolist():
            self.faults.add(f"row {name}" if isinstance(name, int) else name, cause)

    def _to_table(self, inputs: InputBatch, outputs: _Outputs) -> tuple[np.ndarray, pa.Table]:
        """Returns which inputs have finite answers, and the rows of those."""
        answers = self.model.answers
        has_plain_rows = type(answers).row is Answers.row and not (answers.png_output or self.draw)
        names = self.model.output_names
        if has_plain_rows:
            names = list(filter(self._is_written, names))
        is_good = np.ones(len(inputs), bool)
        for name in names:
            if outputs[name].dtype != object:
                is_good &= np.isfinite(outputs[name]).reshape(len(inputs), -1).all(axis=1)
        if has_plain_rows:
            table = prediction_tables.from_outputs(inputs, {name: outputs[name] for name in names})
            return is_good, table if is_good.all() else table.filter(is_good)

        columns = {
            name: outputs[name]
            if name == answers.png_output
            else prediction_tables.to_python(outputs[name])
            for name in names
        }
        rows = []
        for place, example in enumerate(inputs.examples()):
            row = answers.row({name: column[place] for name, column in columns.items()})
            # What was not finite may have been padding that `row` dropped.
            is_good[place] = is_good[place] or to_strict_json(row) == row
            if is_good[place]:
                rows.append(self._finish_row(int(inputs.indexes[place]), example, row))
        return is_good, prediction_tables.from_rows(inputs[is_good], rows)

    def _finish_row(self, index: int, item: Input, row: Row) -> Row:
        """Saves a prediction's pictures, and returns its row as it is to be written."""
        answers = self.model.answers
        if self.draw:
            pictures.save_drawing(self.draw, index, item, row, answers)
        if answers.png_output:
            png = row.pop(answers.png_output)
            if self.masks:
                row = {answers.png_output: pictures.save_mask(self.masks, index, item, png), **row}
        return {name: row[name] for name in row if self._is_written(name)}

    def _is_written(self, name: str) -> bool:
        return self.all_outputs or not self.model.answers.is_written_on_request(name)
