"""What `train` does on an evaluator: it scores the checkpoints that the workers save."""

import json
from collections.abc import Mapping

from data_io.base.console import say
from data_io.base.splits import VALIDATION
from data_io.dataset import Data
from tasks.base import Task
from trainer.cluster.coordination import Cluster
from trainer.errors import RunFailed
from trainer.jobs.evaluate import new_checkpoints
from trainer.jobs.evaluate.evaluation import Scorer
from trainer.jobs.train.outcome import Outcome
from trainer.metric_values import to_strict_json
from trainer.store.checkpoints import Checkpoints

# As long as a run may go between two checkpoints, with a wait in a scheduler's queue.
_TIMEOUT_SECONDS = 24 * 3600


def follow_run(
    task: Task, data: Data | None, eval_sets: Mapping[str, Data], folder: str, cluster: Cluster
) -> Outcome:
    """Prints a line of JSON for each new checkpoint and validation set. It writes no file."""
    say(
        f"This is an evaluator. It scores the newest checkpoint in {folder}, whenever that changes."
    )
    scored: list[tuple[Data | None, str | None]] = [(each, None) for each in eval_sets.values()]
    scored = scored or [(data, VALIDATION)]
    scorers: list[Scorer] = []
    for checkpoint in new_checkpoints.follow_checkpoints(folder, _TIMEOUT_SECONDS):
        scorers = scorers or [Scorer(task, folder, each, split, cluster) for each, split in scored]
        for each_scorer in scorers:
            print(json.dumps(to_strict_json(each_scorer.results(checkpoint))), flush=True)

    scorer = next(iter(scorers), None)
    progress = scorer and new_checkpoints.final_progress(folder, checkpoint.progress.step)
    if not (scorer and progress):
        raise RunFailed(f"No checkpoint has come to {folder} for a day. See the workers' logs.")
    best = Checkpoints(folder).choose("best")
    metrics = scorer.score(best).metrics
    return Outcome(scorer.model, progress.step, progress.best_step, metrics)
