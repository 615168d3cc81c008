"""`predict` from input to output. A stop or a bad file loses none of the rows before it."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from data_io import dataset, unlabelled, unlabelled_rows
from data_io.base.console import progress, say
from data_io.base.errors import Faults, UserError
from data_io.dataset import DataOptions
from data_io.storage import files, ownership
from data_io.unlabelled import Input
from tasks.exhibits import Answers
from trainer.cluster.signals import StopRequest
from trainer.errors import Stopped
from trainer.jobs.predict import prediction_files
from trainer.jobs.predict.predictor import Exported, is_probabilities
from trainer.metric_values import named_apart
from trainer.store.outputs import unfinished

_FAULTS_SHOWN = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    model: Exported
    input: str
    output: str
    split: str | None
    probabilities: bool
    draw: str | None
    options: DataOptions
    masks: str | None = None

    def run(self) -> int:
        """Returns the number of rows."""
        kept = unfinished.path_for((output := self._claim()).path)
        unfinished.require_ours(kept)
        if self.masks and not self.model.answers.png_output:
            raise UserError("This export answers with no masks. Drop --masks.")
        faults = Faults(skip=True, budget=self.options.skip_budget)
        inputs, count = self._inputs(faults)
        if self.draw:
            prediction_files.claim_drawings(self.draw, count)
        job = [self.model.digest, self.probabilities, self.draw and files.absolute(self.draw)]
        if self.masks:
            prediction_files.claim_masks(self.masks, count)
            job.append(files.absolute(self.masks))
        with unfinished.opened(kept, job) as rows:
            with StopRequest() as stop:
                todo = progress(self.model.answers.watched(inputs), "Predicting", count, "examples")
                self._answer(itertools.takewhile(lambda _: not stop.signal, todo), rows, faults)
            so_far = f"{len(rows):,} finished rows are kept in {kept}, and are not made again."
            if stop.signal:
                say(f"Stopped. {so_far} Run the same command to carry on.")
                raise Stopped(stop.signal)
            if faults.found and not self.options.skip_bad:
                raise UserError(_listed(faults.found, so_far if len(rows) else ""))
            faults.check_budget(len(rows))
            if rows.reused:
                say(f"Carried on from {rows.reused:,} rows that were finished before.")
            written = prediction_files.write_rows(output, rows, self.model.answers)
        dataset.report_skipped(faults)
        return written

    def _inputs(self, faults: Faults) -> tuple[Iterator[Input], int]:
        model, wanted = self.model, (self.input, self.split, self.model.specs, self.options)
        if model.table:
            return unlabelled_rows.read(*wanted, faults, model.table)
        return unlabelled.read_inputs(*wanted, faults, self.draw, model.pixel_range, self.masks)

    def _claim(self) -> ownership.Output:
        is_plain = type(self.model.answers) is Answers
        columns = [name for name in self.model.outputs if is_plain and not is_probabilities(name)]
        return ownership.claim(
            self.output,
            "--output",
            lambda path: prediction_files.looks_like_answers(path, columns),
            inputs=[self.input],
        )

    def _answer(self, inputs: Iterable[Input], rows: unfinished.Rows, faults: Faults) -> None:
        waiting: collections.deque[tuple[int, Input]] = collections.deque()

        def unanswered() -> Iterator[Input]:
            for one in inputs:
                if (turn := rows.reserve(one)) is not None:
                    waiting.append((turn, one))
                    yield one

        for one, row in self.model.predict(unanswered(), faults, self.probabilities):
            while waiting[0][1] is not one:  # Those were bad.
                waiting.popleft()
            turn = waiting.popleft()[0]
            if self.draw:
                prediction_files.draw(self.draw, turn, one, row, self.model.answers)
            if name := self.model.answers.png_output:
                content = row.pop(name)
                if self.masks:
                    row = {name: prediction_files.save_mask(self.masks, turn, one, content), **row}
            shown = {n: row[n] for n in row if self.probabilities or not is_probabilities(n)}
            names = one.names or {"id": one.id}
            rows.add(turn, one, {**names, **named_apart(shown, frozenset(names))})


def _listed(faults: list[str], so_far: str) -> str:
    more = [f"and {len(faults) - _FAULTS_SHOWN:,} more"] if len(faults) > _FAULTS_SHOWN else []
    lines = ["These inputs are bad:", *faults[:_FAULTS_SHOWN], *more]
    fix = "Fix or remove them and run the same command, or pass --skip_bad to leave them out."
    return "\n  ".join(lines) + f"\n{fix} {so_far}".rstrip()
