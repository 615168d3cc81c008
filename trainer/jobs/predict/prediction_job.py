"""`predict`, from its input to its output. A stop or a bad file loses none of the finished rows."""

import contextlib
import dataclasses
import itertools
import json
import os
from collections.abc import Iterator, Sequence

import pyarrow as pa

from data_io import dataset, input_batches, unlabelled, unlabelled_rows
from data_io.base.console import progress, say
from data_io.base.errors import Faults, UserError
from data_io.base.parallel import ordered_map
from data_io.dataset import Data, DataOptions
from data_io.input_batches import InputPart
from data_io.sources.digests import digest_bytes
from data_io.sources.source import Source
from data_io.storage import files, ownership
from tasks.exhibits import Answers
from trainer.cluster.coordination import Cluster
from trainer.cluster.signals import StopRequest
from trainer.errors import Stopped
from trainer.jobs.predict import pictures, prediction_files
from trainer.jobs.predict.batch_prediction import BatchPrediction
from trainer.jobs.predict.predictor import Predictor
from trainer.store.outputs import unfinished
from trainer.store.outputs.unfinished import RowJournal

_THREADS_PER_REPLICA = 2  # One prepares a batch while the other's is in the model.
_MAX_FAULTS_LISTED = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictionJob:
    """One `lockstep predict` command, or one call of `trainer.predict`.

    Attributes:
        model: The loaded export.
        cluster: Each worker predicts an equal share of the inputs, and the chief writes all.
        input: The data to predict on.
        split: Which split of `input` to read, if only one.
        all_outputs: Whether to write the outputs that are written only on request.
        draw: A folder for a picture of each prediction.
        options: How to read `input`, and whether to skip bad examples.
        masks: A folder for the PNGs that the export returns.
        allow_unfamiliar: Whether to predict for a table that is plainly unlike the training table.
    """

    model: Predictor
    cluster: Cluster
    input: Data
    split: str | None
    all_outputs: bool
    options: DataOptions
    draw: str | None = None
    masks: str | None = None
    allow_unfamiliar: bool = False

    def write(self, path: str) -> int:
        """Writes the predictions to a file, and on the chief returns the number of rows.

        Raises:
            UserError: If an input is bad, or an output would replace a file of the user's.
            Stopped: After a signal. The same command then carries on from the finished rows.
        """
        output = self._claim_output(path)
        journal_path = unfinished.path_for(output.path, self.cluster.index)
        unfinished.require_ours(journal_path)
        with self._finished_rows(journal_path, path) as journal:
            if self.cluster.is_chief:
                prediction_files.write(output, journal, self.model.answers)
            return len(journal)

    def to_table(self) -> pa.Table:
        """Returns what a Parquet file would hold. It is for a single worker, and keeps nothing."""
        with (
            files.scratch_folder() as folder,
            self._finished_rows(os.path.join(folder, "rows"), output=None) as journal,
        ):
            return prediction_files.to_table(journal, self.model.answers)

    @contextlib.contextmanager
    def _finished_rows(self, journal_path: str, output: str | None) -> Iterator[RowJournal]:
        """Yields a journal, which on the chief has a row for every good input."""
        cluster = self.cluster
        if self.masks and not self.model.answers.png_output:
            raise UserError("This export answers with no masks. Drop --masks.")
        faults = Faults(skip=True, budget=self.options.skip_budget)
        with cluster.chief_first():
            parts = self._open_inputs(faults)
            self._require_room_for_pictures(sum(part.size for part in parts))
        self._require_same_job_on_all_workers(parts, output)
        if not cluster.is_chief:  # The chief has these faults already.
            faults.descriptions.clear()

        with unfinished.open_journal(journal_path, self._identity()) as journal:
            signal = self._predict_own_share(parts, journal, faults)
            if not signal:
                self._send_to_chief(journal, faults)
            kept = (
                f"{len(journal):,} finished rows are kept in {journal_path}, and are not made "
                "again."
            )
            if signal:
                say(f"Stopped. {kept} Run the same command to carry on." if output else "Stopped.")
                raise Stopped(signal)
            if cluster.is_chief:
                if faults.descriptions and not self.options.skip_bad:
                    what_is_kept = kept if len(journal) and output else ""
                    raise UserError(_describe_faults(faults.descriptions, what_is_kept))
                faults.check_budget(len(journal))
            yield journal
            if cluster.is_chief:
                dataset.report_skipped(faults)
            cluster.barrier()

    def _claim_output(self, output: str) -> ownership.OutputFile:
        expected_names = []
        if type(self.model.answers) is Answers:  # A subclass may write other names.
            names = self.model.output_names
            expected_names = [name for name in names if not Answers.is_written_on_request(name)]
        return ownership.reserve_output(
            output,
            "--output",
            lambda path: prediction_files.looks_like_predictions(path, expected_names),
            inputs=[dataset.describe(self.input)],
        )

    def _identity(self) -> list[object]:
        """Returns what must be the same for an earlier command's rows to be reused."""
        identity: list[object] = [self.model.digest, self.all_outputs]
        identity.append(self.draw and files.absolute(self.draw))
        if self.masks:
            identity.append(files.absolute(self.masks))
        return identity

    def _open_inputs(self, faults: Faults) -> list[InputPart]:
        arguments = (self.input, self.split, self.model.specs, self.options, faults)
        trained = self.model.table
        if not trained:
            return unlabelled.open_inputs(*arguments, self.draw, self.model.pixel_range, self.masks)
        sources = unlabelled_rows.open_table(*arguments, trained)
        for source in sources.values():
            self._require_like_training(source)
        return [
            unlabelled_rows.table_part(source, self.model.specs, id_prefix, trained)
            for id_prefix, source in sources.items()
        ]

    def _require_same_job_on_all_workers(
        self, parts: Sequence[InputPart], output: str | None
    ) -> None:
        """Otherwise the chief would join shares of different inputs, or of different models."""
        facts = {
            "--model, or the outputs that they write": self._identity(),
            "--input or --split": [files.absolute(dataset.describe(self.input)), self.split],
            "--output": output and files.absolute(output),
            "number of inputs": [part.size for part in parts],
        }
        digests = [digest_bytes(json.dumps(value).encode()) >> 1 for value in facts.values()]
        for name, by_worker in zip(facts, self.cluster.exchange(digests).T, strict=True):
            if len(set(by_worker)) > 1:
                raise UserError(
                    f"The workers differ in their {name}. They share one job, so give all the same "
                    "command and the same files. Start separate jobs each by itself."
                )

    def _require_room_for_pictures(self, input_count: int) -> None:
        if self.draw:
            pictures.require_free_for_drawings(self.draw, input_count)
        if self.masks:
            pictures.require_free_for_masks(self.masks, input_count)

    def _require_like_training(self, table: Source) -> None:
        if self.allow_unfamiliar or not len(table):
            return
        differences = self.model.answers.differences_from_training(table.select(self.model.specs))
        if differences:
            name = dataset.describe(self.input)
            heading = f"{name} is not like the table that the model was trained on:"
            raise UserError(
                "\n  ".join([heading, *differences])
                + "\nTo predict for these rows as they are, pass --allow_unfamiliar."
            )

    def _predict_own_share(
        self, parts: Sequence[InputPart], journal: RowJournal, faults: Faults
    ) -> int:
        """Returns the number of the signal that has stopped it, or 0."""
        cluster, model = self.cluster, self.model
        count = sum(part.size for part in parts)
        share = range(
            count * cluster.index // cluster.workers, count * (cluster.index + 1) // cluster.workers
        )
        prediction = BatchPrediction(
            model=model,
            journal=journal,
            faults=faults,
            all_outputs=self.all_outputs,
            draw=self.draw,
            masks=self.masks,
        )
        with StopRequest() as stop:
            chunks = model.answers.watched_batches(input_batches.read_parts(parts, share))
            batches = (
                each for chunk in chunks for each in chunk.split(model.batch_size, model.specs)
            )
            counted = progress(batches, "Predicting", len(share), "examples", size_of=len)
            until_stopped = itertools.takewhile(lambda _: not stop.signal, counted)
            threads = _THREADS_PER_REPLICA * len(cluster.devices)
            for predicted in ordered_map(
                prediction.predict, until_stopped, threads, ahead_per_core=1
            ):
                prediction.finish(predicted)
            if prediction.reused_count:
                say(f"Carried on from {prediction.reused_count:,} rows that were finished before.")
        return stop.signal

    def _send_to_chief(self, journal: RowJournal, faults: Faults) -> None:
        """Gives the chief the other workers' rows and faults, in order."""
        self.cluster.barrier()
        for record in self.cluster.send_to_chief(journal.records()):
            journal.append_record(record)
        for message in self.cluster.send_to_chief([json.dumps(faults.descriptions).encode()]):
            faults.descriptions += json.loads(message)


def _describe_faults(faults: list[str], what_is_kept: str) -> str:
    lines = ["These inputs are bad:", *faults[:_MAX_FAULTS_LISTED]]
    if len(faults) > _MAX_FAULTS_LISTED:
        lines.append(f"and {len(faults) - _MAX_FAULTS_LISTED:,} more")
    fix = "Fix or remove them and run the same command, or pass --skip_bad to leave them out."
    return "\n  ".join(lines) + f"\n{fix} {what_is_kept}".rstrip()
