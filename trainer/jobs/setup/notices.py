"""Telling the user, as a run starts, which of Lockstep's promises it gives up."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from data_io.base.errors import abridged
from data_io.base.splits import TRAIN
from trainer.engine.input.own_input import hosts_overlap
from trainer.model.randomness.seeded_ops import SeededBy
from trainer.store.progress import Progress

if TYPE_CHECKING:
    from trainer.jobs.setup.assembly import Assembly

_TOLERABLE_WASTE = 4  # Bytes fetched for each that is used.
_TIES = {
    SeededBy.STEP: "They follow the step, and are the same for its whole batch.",
    SeededBy.MICROBATCH: "A resume is exact, but they differ with the replicas and microbatches.",
}


def about_the_adapter(parts: "Assembly") -> Iterator[str]:
    network, settings = parts.state.network, parts.settings
    if not (adapter := network.adapter):
        if own := _own_training(network.model):
            yield (
                f"The model's own {' and '.join(own)} will not be called. Lockstep calls the "
                "model, and then the task's `losses`. To keep them, use tasks.from_keras."
            )
        return
    yield from adapter.notices()
    changed = [
        f"{name} is {getattr(settings, name)}, not {value}"
        for name, value in adapter.settings().items()
        if value is not None and getattr(settings, name) != value
    ]
    changed += [
        f"the {name} is that of Optimization"
        for name, value in adapter.optimization().items()
        if getattr(settings.optimization, name) != value
    ]
    if changed:
        yield f"Lockstep's settings overrule the task's own: {'; '.join(changed)}."
    if parts.microbatches > 1 and network.training_facts.has_sparse_gradients:
        yield (
            "Microbatches make an embedding's gradient dense. An optimizer that clips it "
            "slice by slice then gives slightly other weights than without MICROBATCH_SIZE."
        )
    if network.training_facts.divides_loss_by_batch_sum:
        yield (
            "The loss is divided by a sum over the examples that one replica holds at once, so "
            "results depend on the topology: on the number of replicas, and on MICROBATCH_SIZE."
        )


def about_the_model(parts: "Assembly") -> Iterator[str]:
    network = parts.state.network
    if parts.microbatches > 1 and network.uses_microbatch_statistics:
        yield (
            f"BatchNorm sees microbatches of {parts.microbatch}, not the whole batch, so "
            "results depend on that size. With norm = 'group' or 'frozen' they do not."
        )
    elif parts.cluster.replicas > 1 and network.uses_replica_statistics:
        yield (
            "BatchNorm sees one replica's share of each batch, so results depend on the number of "
            "replicas. See docs/guarantees.md."
        )
    if parts.microbatches > 1 and (written := network.custom_statistics):
        yield (
            f"The model updates {abridged(written, 3)} from each microbatch of {parts.microbatch}, "
            "so results depend on that size."
        )
    if ops := parts.model_info.unseeded_random_ops:
        yield (
            f"The model draws random numbers ({', '.join(ops)}) that no checkpoint holds, so a "
            "resumed run will not match an unbroken one exactly."
        )
    draws = [draw for draw in network.training_facts.random_ops if not draw.is_seed]
    for tie, meaning in _TIES.items():
        if names := [draw.name for draw in draws if draw.seeded_by is tie]:
            yield f"Some random numbers ({abridged(names, 3)}) belong to no example. {meaning}"
    if names := list(parts.model_info.untracked_variables):
        yield (
            f"This run was begun without the variables {abridged(names, 5)}, which are neither "
            "trained nor saved. A new run would train them."
        )


def _own_training(model: Any) -> list[str]:
    found = {name: getattr(model, name, None) for name in ("train_step", "compute_loss")}
    methods = [
        f"`{name}`"
        for name, method in found.items()
        if method and not method.__module__.startswith(("keras.", "tf_keras."))
    ]
    return methods + ["compiled loss and optimizer"] * bool(getattr(model, "loss", None))


def about_the_input(parts: "Assembly") -> Iterator[str]:
    name = type(parts.task).__name__
    if ops := parts.feed.unseeded_ops:
        yield (
            f"{name}.preprocess draws random numbers ({', '.join(ops)}) without its seed, so "
            "augmentation will not repeat. Use tf.random.stateless_* with that seed."
        )
    if parts.feed.plan.dataset is not None:
        yield (
            "The data is a tf.data.Dataset, so nothing is held out, and a resume reads it again up "
            "to its place."
        )
        if not all(parts.feed.is_deterministic):
            yield "It draws random numbers that follow no seed, so the run will not repeat exactly."
    elif parts.feed.plan.shards_between_hosts:
        yield f"{name}.input_fn gives every worker the same examples, so Lockstep shares them out."
    if parts.settings.input.service:
        yield (
            "With the tf.data service, batches arrive in no fixed order, and a lost service worker "
            "or a resume can skip or repeat some examples. See docs/distribution.md."
        )


def about_the_images(parts: "Assembly") -> Iterator[str]:
    if way := parts.feed.describe_image_decoding(parts.cluster.remote_input):
        yield f"Images are prepared by {way}."


def about_the_storage(parts: "Assembly", asked_run_bytes: int) -> Iterator[str]:
    train, order, settings = parts.feed.source, parts.order, parts.settings
    if train is None or order is None or train.fits_in(settings.input.cache_bytes):
        return
    is_fitted = settings.run_bytes != asked_run_bytes
    if is_fitted and order.run_length > 1 and order != train.order(settings.seed, asked_run_bytes):
        yield (
            "The data is shuffled in strips as long as the blocks that the pod's hosts fetch. To "
            f"start the same run on other hardware, set Settings.run_bytes = {settings.run_bytes}."
        )
    block = train.block_bytes(settings.input)
    if block > _TOLERABLE_WASTE * order.run_length * train.example_bytes:
        fix = "Import trainer before tensorflow, or export GCS_READ_CACHE_BLOCK_SIZE_MB=0."
        if settings.input.block_bytes:
            fix = "Raise InputOptions.cache_bytes, or see docs/tpu.md."
        yield (
            f"The storage is read in blocks of {block / 1e6:.0f} MB, far longer than this run's "
            f"reads, so each epoch will fetch the data many times over. {fix}"
        )


def about_the_resumed_input(parts: "Assembly", workers_before: int | None) -> Iterator[str]:
    plan, workers = parts.feed.plan, parts.cluster.workers
    if not plan.skips_to_start or workers_before in (None, workers):
        return
    if parts.feed.has_own_dataset and hosts_overlap(parts.feed, max(workers, workers_before or 1)):
        return  # Lockstep shards it by position, which is the same for any number of workers.
    yield (
        f"The number of workers was {workers_before} and is now {workers}, so input_fn makes other "
        "shards. Each worker skips its share of the examples that are done. Within the current "
        "pass over the data, some examples may be repeated, and as many left out. Later passes "
        "are whole."
    )


def about_the_new_rates(
    parts: "Assembly", progress: Progress, log: Sequence[Mapping[str, Any]]
) -> Iterator[str]:
    """A schedule spans the whole run, so another length moves the rate."""
    lines = [line for line in log if line["split"] == TRAIN and line["step"] == progress.step]
    for objective, updater in parts.state.updaters.items():
        name = updater.objective.qualify("learning_rate")
        before = lines[-1].get(name) if lines else None
        rate = updater.rate_on_host(progress.step, progress.rates.get(objective))
        if before is not None and not math.isclose(before, rate, rel_tol=0.1):
            yield (
                f"The schedule now spans {parts.total_steps:,} steps, so {name} goes from "
                f"{before:.2g} to {rate:.2g}."
            )
