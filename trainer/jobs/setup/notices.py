"""Telling the user, as a run starts, which of Lockstep's promises it gives up."""

from collections.abc import Iterator
from typing import Any

from data_io.base.errors import abridged
from data_io.sources import sizes
from tasks.adapter import Adapter
from trainer.cluster.coordination import Cluster
from trainer.engine.input.task_input import TaskInput
from trainer.jobs.setup.virtual_batches import MicrobatchOption, MicrobatchPlanner
from trainer.model.network import Network
from trainer.model.randomness.seeded_ops import SeededBy
from trainer.settings import Settings

_TOLERABLE_WASTE = 4  # Bytes fetched for each that is used.


def about_the_model(
    network: Network, settings: Settings, cluster: Cluster, microbatch_size: int
) -> Iterator[str]:
    """Yields what will go unused, and what makes results depend on the hardware or on restarts."""
    has_microbatches = microbatch_size < settings.replica_batch(cluster.replicas)
    if network.adapter:
        yield from network.adapter.notices()
        yield from _about_overruled_settings(network.adapter, settings)
        yield from _about_the_adapters_step(network, has_microbatches)
    else:
        yield from _about_unused_training_code(network.model)

    yield from _about_random_ops(network)
    if names := list(network.info.untracked_variables):
        yield (
            f"This run was begun without the variables {abridged(names, 5)}, which are neither "
            "trained nor saved. A new run would train them."
        )


def about_virtual_batches(planner: MicrobatchPlanner, option: MicrobatchOption) -> Iterator[str]:
    """Yields what the virtual batch decides, and what it costs on this hardware."""
    network = planner.network
    settings = planner.settings
    size = settings.virtual_batch_size
    layout = option.layout
    is_divided = option.microbatch_size < settings.global_batch_size
    if size is None and is_divided and network.training_facts.looks_across_examples:
        yield (
            "This run began without virtual batches, so the model sees one microbatch at a time, "
            "and results depend on the replicas and the microbatch size. A new run's would not."
        )
    if layout is None:
        return

    parts = []  # What sees examples together.
    if network.batch_norms():
        parts.append("BatchNorm")
    elif network.training_facts.mixing_op:
        parts.append("the step")
    if layout.input_works_on_batches:
        parts.append("the input's batch operations")
    if parts and layout.count > 1:
        yield (
            f"Virtual batches of {size} examples go through {' and '.join(parts)} together. "
            f"For the result of Keras's fit, set VIRTUAL_BATCH_SIZE = {layout.global_batch_size}."
        )
    if (mixing_op := network.training_facts.mixing_op) and layout.count > 1:
        yield f"They run one after the other, since {mixing_op} looks across examples."
    limit = settings.microbatch_size
    if isinstance(limit, int) and option.microbatch_size > limit:
        yield (
            f"A replica holds {option.microbatch_size} examples at once, and not {limit}, since "
            f"the model sees them together. To hold fewer, start a run with VIRTUAL_BATCH_SIZE = "
            f"{planner.largest_virtual_batch_within(limit)}."
        )
    elif layout.copies > 1:
        yield (
            f"A virtual batch of {size} must be whole on a replica, so {layout.copies} replicas "
            "repeat each other's work. A run with VIRTUAL_BATCH_SIZE = "
            f"{planner.largest_virtual_batch_within(layout.virtual_batch_size)} would use them "
            "all, and give another result."
        )


def _about_overruled_settings(adapter: Adapter, settings: Settings) -> Iterator[str]:
    overruled = [
        f"{name} is {getattr(settings, name)}, not {value}"
        for name, value in adapter.settings().items()
        if value is not None and getattr(settings, name) != value
    ]
    overruled += [
        f"the {name} is that of Optimization"
        for name, value in adapter.optimization().items()
        if getattr(settings.optimization, name) != value
    ]
    if overruled:
        yield f"Lockstep's settings overrule the task's own: {'; '.join(overruled)}."


def _about_the_adapters_step(network: Network, has_microbatches: bool) -> Iterator[str]:
    is_affected = network.training_facts.has_sparse_gradients and not network.virtual_batch_size
    if has_microbatches and is_affected:
        yield (
            "Microbatches make an embedding's gradient dense. An optimizer that clips it "
            "slice by slice then gives slightly other weights than without MICROBATCH_SIZE."
        )


def _about_unused_training_code(model: Any) -> Iterator[str]:
    unused = []
    for name in ("train_step", "compute_loss"):
        method = getattr(model, name, None)
        if method and not method.__module__.startswith(("keras.", "tf_keras.")):
            unused.append(f"`{name}`")
    if getattr(model, "loss", None):
        unused.append("compiled loss and optimizer")
    if unused:
        yield (
            f"The model's own {' and '.join(unused)} will not be called. Lockstep calls the "
            "model, and then the task's `losses`. To keep them, use tasks.from_keras."
        )


def _about_random_ops(network: Network) -> Iterator[str]:
    if unseeded := network.info.unseeded_random_ops:
        yield (
            f"The model draws random numbers ({', '.join(unseeded)}) that no checkpoint holds, so "
            "a resumed run will not match an unbroken one exactly."
        )
    random_ops = network.training_facts.random_ops
    if names := [op.name for op in random_ops if op.seeded_by is SeededBy.STEP and not op.is_seed]:
        yield (
            f"Some random numbers ({abridged(names, 3)}) belong to no example. They follow the "
            "step, and are the same for its whole batch."
        )


def about_the_input(training_input: TaskInput, cluster: Cluster) -> Iterator[str]:
    """Yields what keeps the input from repeating exactly, and how images are decoded."""
    task_name = type(training_input.task).__name__
    if unseeded := training_input.unseeded_ops:
        yield (
            f"{task_name}.preprocess draws random numbers ({', '.join(unseeded)}) without its "
            "seed, so augmentation will not repeat. Use tf.random.stateless_* with that seed."
        )
    if training_input.plan.dataset is not None:
        yield (
            "The data is a tf.data.Dataset, so nothing is held out, and a resume reads it again up "
            "to its place."
        )
        if not all(training_input.is_deterministic):
            yield "It draws random numbers that follow no seed, so the run will not repeat exactly."
    elif training_input.plan.shards_between_hosts:
        yield (
            f"{task_name}.input_fn gives every worker the same examples, so Lockstep shares them "
            "out."
        )
    if decoder := training_input.describe_image_decoding(cluster.remote_input):
        yield f"Images are prepared by {decoder}."


def about_the_storage(
    training_input: TaskInput, settings: Settings, requested_run_bytes: int
) -> Iterator[str]:
    """Yields what the storage's block size means for data that does not fit in memory.

    `requested_run_bytes` is `Settings.run_bytes` before it was fitted to a pod.
    """
    train = training_input.source
    order = training_input.plan.order
    if train is None or order is None or sizes.fits_in(train, settings.input.cache_bytes):
        return

    has_fitted_strips = settings.run_bytes != requested_run_bytes and order.run_length > 1
    if has_fitted_strips and order != train.order(settings.seed, requested_run_bytes):
        yield (
            "The data is shuffled in strips as long as the blocks that the pod's hosts fetch. To "
            f"start the same run on other hardware, set Settings.run_bytes = {settings.run_bytes}."
        )

    block_bytes = sizes.block_bytes(train, settings.input)
    if block_bytes > _TOLERABLE_WASTE * order.run_length * train.example_bytes:
        if settings.input.block_bytes:
            fix = "Raise InputOptions.cache_bytes, or see docs/tpu.md."
        else:
            fix = "Import trainer before tensorflow, or export GCS_READ_CACHE_BLOCK_SIZE_MB=0."
        yield (
            f"The storage is read in blocks of {block_bytes / 1e6:.0f} MB, far longer than this "
            f"run's reads, so each epoch will fetch the data many times over. {fix}"
        )
