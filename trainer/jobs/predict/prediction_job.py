"""`predict`, from its input to its output. A stop or a bad file loses none of the finished rows."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from data_io import dataset, unlabelled, unlabelled_rows
from data_io.base.console import progress, say
from data_io.base.errors import Faults, UserError
from data_io.dataset import DataOptions
from data_io.sources.source import Source
from data_io.storage import files, ownership
from data_io.unlabelled import Input
from tasks.exhibits import Answers, Row
from trainer.cluster.signals import StopRequest
from trainer.errors import Stopped
from trainer.jobs.predict import pictures, prediction_files
from trainer.jobs.predict.predictor import Predictor
from trainer.metric_values import prefix_reserved_names
from trainer.store.outputs import unfinished
from trainer.store.outputs.unfinished import RowJournal

_MAX_FAULTS_LISTED = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictionJob:
    """One `lockstep predict` command.

    Attributes:
        model: The loaded export.
        input: The path of the data to predict.
        output: The path of the file to write.
        split: Which split of `input` to read, if only one.
        all_outputs: Whether to write the outputs that are written only on request.
        draw: A folder for a picture of each prediction.
        options: How to read `input`, and whether to skip bad examples.
        masks: A folder for the PNGs that the export returns.
        allow_unfamiliar: Whether to predict for a table that is plainly unlike the training table.
    """

    model: Predictor
    input: str
    output: str
    split: str | None
    all_outputs: bool
    draw: str | None
    options: DataOptions
    masks: str | None = None
    allow_unfamiliar: bool = False

    def run(self) -> int:
        """Writes the predictions, and returns the number of rows.

        Raises:
            UserError: If an input is bad, or an output would replace a file of the user's.
            Stopped: After a signal. The same command then carries on from the finished rows.
        """
        output = self._claim_output()
        journal_path = unfinished.path_for(output.path)
        unfinished.require_ours(journal_path)
        if self.masks and not self.model.answers.png_output:
            raise UserError("This export answers with no masks. Drop --masks.")
        faults = Faults(skip=True, budget=self.options.skip_budget)
        inputs, input_count = self._read_inputs(faults)
        if self.draw:
            pictures.require_free_for_drawings(self.draw, input_count)
        if self.masks:
            pictures.require_free_for_masks(self.masks, input_count)

        with unfinished.open_journal(journal_path, self._identity()) as journal:
            with StopRequest() as stop:
                watched = self.model.answers.watched(inputs)
                with_progress = progress(watched, "Predicting", input_count, "examples")
                until_stopped = itertools.takewhile(lambda _: not stop.signal, with_progress)
                self._predict(until_stopped, journal, faults)
            kept = (
                f"{len(journal):,} finished rows are kept in {journal_path}, and are not made "
                "again."
            )
            if stop.signal:
                say(f"Stopped. {kept} Run the same command to carry on.")
                raise Stopped(stop.signal)
            if faults.descriptions and not self.options.skip_bad:
                raise UserError(_describe_faults(faults.descriptions, kept if len(journal) else ""))
            faults.check_budget(len(journal))
            if journal.reused_count:
                say(f"Carried on from {journal.reused_count:,} rows that were finished before.")
            prediction_files.write_rows(output, journal, self.model.answers)
            row_count = len(journal)
        dataset.report_skipped(faults)
        return row_count

    def _claim_output(self) -> ownership.OutputFile:
        expected_names = []
        if type(self.model.answers) is Answers:  # A subclass may write other names.
            names = self.model.output_names
            expected_names = [name for name in names if not Answers.is_written_on_request(name)]
        return ownership.reserve_output(
            self.output,
            "--output",
            lambda path: prediction_files.looks_like_predictions(path, expected_names),
            inputs=[self.input],
        )

    def _identity(self) -> list[object]:
        """Returns what must be the same for an earlier command's rows to be reused."""
        identity: list[object] = [self.model.digest, self.all_outputs]
        identity.append(self.draw and files.absolute(self.draw))
        if self.masks:
            identity.append(files.absolute(self.masks))
        return identity

    def _read_inputs(self, faults: Faults) -> tuple[Iterator[Input], int]:
        """Returns the inputs, and how many there are."""
        arguments = (self.input, self.split, self.model.specs, self.options, faults)
        trained = self.model.table
        if not trained:
            return unlabelled.read_inputs(*arguments, self.draw, self.model.pixel_range, self.masks)
        sources = unlabelled_rows.open_table(*arguments, trained)
        for source in sources.values():
            self._require_like_training(source)
        inputs = itertools.chain.from_iterable(
            unlabelled_rows.read_rows(source, self.model.specs, id_prefix, trained)
            for id_prefix, source in sources.items()
        )
        return inputs, sum(map(len, sources.values()))

    def _require_like_training(self, table: Source) -> None:
        if self.allow_unfamiliar or not len(table):
            return
        differences = self.model.answers.differences_from_training(table.select(self.model.specs))
        if differences:
            heading = f"{self.input} is not like the table that the model was trained on:"
            raise UserError(
                "\n  ".join([heading, *differences])
                + "\nTo predict for these rows as they are, pass --allow_unfamiliar."
            )

    def _predict(self, inputs: Iterable[Input], journal: RowJournal, faults: Faults) -> None:
        """Predicts each input that the journal has no row for, and adds its row."""
        in_flight: collections.deque[tuple[int, Input]] = collections.deque()

        def inputs_without_rows() -> Iterator[Input]:
            for item in inputs:
                index = journal.reserve(item)
                if index is not None:
                    in_flight.append((index, item))
                    yield item

        for item, row in self.model.predict(inputs_without_rows(), faults, self.all_outputs):
            index, oldest = in_flight.popleft()
            while oldest is not item:  # The model passed over a bad input.
                index, oldest = in_flight.popleft()
            journal.add(index, item, self._finish_row(index, item, row))

    def _finish_row(self, index: int, item: Input, row: Row) -> Row:
        """Saves a prediction's pictures, and returns its row as it is to be written."""
        answers = self.model.answers
        if self.draw:
            pictures.save_drawing(self.draw, index, item, row, answers)
        if answers.png_output:
            png = row.pop(answers.png_output)
            if self.masks:
                row = {answers.png_output: pictures.save_mask(self.masks, index, item, png), **row}
        if not self.all_outputs:
            row = {name: row[name] for name in row if not answers.is_written_on_request(name)}
        id_columns = item.id_columns or {"id": item.id}
        return {**id_columns, **prefix_reserved_names(row, frozenset(id_columns))}


def _describe_faults(faults: list[str], what_is_kept: str) -> str:
    lines = ["These inputs are bad:", *faults[:_MAX_FAULTS_LISTED]]
    if len(faults) > _MAX_FAULTS_LISTED:
        lines.append(f"and {len(faults) - _MAX_FAULTS_LISTED:,} more")
    fix = "Fix or remove them and run the same command, or pass --skip_bad to leave them out."
    return "\n  ".join(lines) + f"\n{fix} {what_is_kept}".rstrip()
