"""What `train` prints as it starts and as it ends."""

from collections.abc import Iterator

from data_io.base.errors import abridged
from data_io.order import Bucketed
from data_io.sequences.options import Packing
from tasks.base import row_format_of
from trainer.cluster.coordination import Cluster
from trainer.engine.evaluation import intervals
from trainer.engine.hooks.calls import describe_rate_adjustments
from trainer.engine.input.sequences import row_lengths
from trainer.engine.loop import Loop
from trainer.jobs.setup.assembly import Assembly
from trainer.store.progress import Progress


def describe_hardware(cluster: Cluster) -> str:
    role = f"; this is {cluster.role}" if cluster.role else ""
    return f"Running on {cluster.description}{role}"


def describe_start(assembly: Assembly, loop: Loop, trained_on: int | None) -> Iterator[str]:
    """`trained_on` counts the validation examples that are in the training data too."""
    step = loop.progress.step
    if loop.finished:
        is_out_of_steps = loop.progress.is_final(assembly.total_steps, None)
        limit = "TRAIN_STEPS" if is_out_of_steps else "Settings.patience"
        yield f"This run finished at step {step:,}. Raise {limit} to continue it."
        return

    train = assembly.sources.train
    validation = assembly.sources.validation
    if train is not None:
        validation_count = "no" if validation is None else f"{len(validation):,}"
        yield f"Data: {len(train):,} training and {validation_count} validation examples"
    first_split, *other_splits = assembly.sources.validation_splits
    if other_splits:
        yield f"{first_split} picks the best checkpoint. Also scored: {', '.join(other_splits)}"
    yield from _describe_rows(assembly)
    if validation is not None and assembly.sources.held_out.description:
        yield f"Validating on {assembly.sources.held_out.description}. --holdout_by changes that."
    if left_out_count := assembly.sources.left_out_count:
        yield f"{left_out_count:,} more validation examples are trained on too, and are not scored."
    if validation is not None and trained_on:
        is_by_chance = assembly.sources.expects_duplicates
        meaning = (
            "as new ones with so few values would be" if is_by_chance else "which flatters them"
        )
        yield (
            f"{trained_on:,} of the {len(validation):,} validation examples are in the training "
            f"data too, {meaning}."
        )

    beginning = f"Resuming after step {step:,}" if step else "Starting"
    is_packed = isinstance(row_format_of(assembly.task), Packing)
    batches = f"{assembly.settings.global_batch_size} {'rows' if is_packed else 'examples'}"
    if assembly.microbatch_count > 1:
        batches += f", in microbatches of {assembly.microbatch_size}"
    yield (
        f"{beginning}: {assembly.trainable_weight_count:,} weights, "
        f"{assembly.total_steps:,} steps of {batches}"
    )
    if assembly.state.sharding.is_sharded:
        yield f"The optimizer's state is sharded over {assembly.cluster.replicas} replicas."
    yield from describe_rate_adjustments(loop.progress)


def _describe_rows(assembly: Assembly) -> Iterator[str]:
    row_format = row_format_of(assembly.task)
    rows = assembly.training_input.source
    if row_format is None or rows is None:
        return
    lengths = row_lengths(rows)
    tokens = f"Sequences: {lengths.sum():,} training tokens"
    if not isinstance(assembly.order, Bucketed):
        yield f"{tokens}, packed into {len(rows):,} rows of {row_format.length:,}"
        return
    yield f"{tokens}, in buckets of {abridged(assembly.order.bucket_lengths)}"
    if row_format.tokenization and (full_count := (lengths == row_format.length).sum()):
        yield f"{full_count:,} examples fill all {row_format.length:,} tokens, and may be cut."


def describe_early_stop(progress: Progress, total_steps: int) -> str | None:
    """Says why the run ended before its last step, if it did."""
    if progress.stopped_at_length == total_steps:
        return f"A hook stopped the run at step {progress.step:,}."
    if progress.step < total_steps:
        return f"Stopped early: no new best in {progress.evaluations_since_best} evaluations."
    return None


def describe_best(
    metric: str, value: float | None, step: int, uncertainty: intervals.Intervals
) -> Iterator[str]:
    """Yields sentences on the monitored metric of the best checkpoint."""
    if value is not None:
        yield f"Best validation {metric}: {value:.4g}, at step {step:,}."
    if bounds := uncertainty.bounds.get(metric):
        yield (
            f"Over {uncertainty.basis}, its 95% interval is {intervals.format_bounds(bounds)}, and "
            "those also chose the step."
        )
