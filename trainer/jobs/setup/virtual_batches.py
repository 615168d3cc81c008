"""Choosing a run's virtual batch, and how this start's hardware holds it."""

import dataclasses
import math
from typing import NamedTuple

from data_io.base.errors import UserError, abridged
from data_io.virtual_batches import BatchLayout
from trainer.cluster.coordination import Cluster
from trainer.engine.input.task_input import TaskInput
from trainer.model.network import Network
from trainer.settings import Settings, divisors
from trainer.store.record import RunRecord

_USUAL_REPLICAS = 8
# BatchNorm loses accuracy on fewer examples than the first, and gains none on more than the second.
_SMALLEST_DEFAULT = 8
_LARGEST_DEFAULT = 32


def default_size(global_batch_size: int) -> int:
    """The divisor of the global batch that suits both BatchNorm and the usual hardware."""
    target = min(max(global_batch_size // _USUAL_REPLICAS, _SMALLEST_DEFAULT), _LARGEST_DEFAULT)
    sizes = divisors(global_batch_size)
    usable = [size for size in sizes if size >= _SMALLEST_DEFAULT // 2] or [global_batch_size]
    return max((size for size in usable if size <= target), default=usable[0])


def with_virtual_batch_size(settings: Settings, stored_run: RunRecord | None) -> Settings:
    """Fills in the stored run's size, or a new run's default.

    Raises:
        UserError: If the size does not divide the global batch, or is not the stored run's.
    """
    size = settings.virtual_batch_size
    global_batch_size = settings.global_batch_size
    if stored_run and not stored_run.rules.has_virtual_batches:
        if size or settings.bitwise:
            raise UserError(
                "This run began without virtual batches, so it cannot have VIRTUAL_BATCH_SIZE or "
                "Settings.bitwise. Drop that, or start a new run from it with Settings.init_from."
            )
        return settings
    if stored_run:
        stored_size = stored_run.settings["virtual_batch_size"]
        if size not in (None, stored_size):
            raise UserError(
                f"This run has VIRTUAL_BATCH_SIZE = {stored_size}, and {size} would make it a "
                "different run. Restore that, or start a new run from it with Settings.init_from."
            )
        size = stored_size
    if size and global_batch_size % size:
        raise UserError(
            f"VIRTUAL_BATCH_SIZE is {size}, which does not divide GLOBAL_BATCH_SIZE "
            f"{global_batch_size}. Use one of: {abridged(divisors(global_batch_size))}."
        )
    return dataclasses.replace(settings, virtual_batch_size=size or default_size(global_batch_size))


class MicrobatchOption(NamedTuple):
    """A microbatch size that the run can use, and which replica then holds which example."""

    microbatch_size: int
    layout: BatchLayout | None  # None if any replica may hold any example.


@dataclasses.dataclass(frozen=True)
class MicrobatchPlanner:
    """Finds the microbatches in which a cluster can give a model its virtual batches."""

    network: Network
    training_input: TaskInput
    settings: Settings
    cluster: Cluster

    @property
    def keeps_sparse_gradients(self) -> bool:
        """Whether an adapter's optimizer gets sparse gradients just as its own trainer gives them.

        Some optimizers clip those otherwise than the dense ones that microbatches add up to. So it
        is done only for a run that asks for `fit`'s result, and that run has no microbatches.
        """
        is_one_batch = self.settings.virtual_batch_size in (None, self.settings.global_batch_size)
        return is_one_batch and self.network.training_facts.has_sparse_gradients

    def options(self) -> dict[int, MicrobatchOption]:
        """By microbatch size, from the smallest up. There is at least one."""
        network = self.network
        virtual_batch_size = self.settings.virtual_batch_size
        # One virtual batch at a time is right for any model, and has the same shapes everywhere.
        runs_in_turn = network.is_bitwise or network.training_facts.mixing_op
        if virtual_batch_size and runs_in_turn:
            layout = self._layouts(virtual_batch_size, spans_replicas=False)[-1]
            return {virtual_batch_size: MicrobatchOption(virtual_batch_size, layout)}

        if virtual_batch_size and network.training_facts.has_batch_norm:
            # Neither XLA nor recomputation can exchange statistics between replicas in mid-step.
            if self.settings.xla is True or self.settings.recompute:
                layouts = self._layouts(virtual_batch_size, spans_replicas=False)[-1:]
            else:
                layouts = self._layouts(virtual_batch_size, spans_replicas=True)
            options = {  # A later layout has fewer replicas share a virtual batch, and so wins.
                size: MicrobatchOption(size, layout)
                for layout in layouts
                for size in divisors(layout.replica_batch_size)
                if size % layout.piece_size == 0
            }
            return dict(sorted(options.items()))

        input_layout = None
        if virtual_batch_size and self.training_input.works_on_batches:
            input_layout = self._layouts(virtual_batch_size, spans_replicas=True)[-1]
        sizes = divisors(self.settings.replica_batch(self.cluster.replicas))
        if virtual_batch_size and self.keeps_sparse_gradients:
            sizes = sizes[-1:]
        return {size: MicrobatchOption(size, input_layout) for size in sizes}

    def choose(self, limit: int | None, is_size_given: bool, is_resume: bool) -> MicrobatchOption:
        """Returns the option with the largest microbatch up to `limit`.

        Args:
            limit: The most examples that a replica may hold. None is any number.
            is_size_given: Whether the user set the size of the virtual batch.
            is_resume: Whether it is too late to change that.

        Raises:
            UserError: If this cluster cannot give the model its virtual batches.
        """
        options = self.options()
        smallest = min(options)
        fitting = [size for size in options if limit is None or size <= limit]
        # It is Lockstep that keeps the default from being smaller, so such a batch is held anyway.
        if not fitting and (is_size_given or smallest > _SMALLEST_DEFAULT):
            raise self.too_large_error(f"MICROBATCH_SIZE is {limit}", limit or 1, is_resume)
        option = options[max(fitting, default=smallest)]
        self._require_one_virtual_batch_for_queues()
        if option.layout and option.layout.copies > 1 and self.network.has_whole_batch_loss:
            size = self.largest_virtual_batch_within(self.settings.global_batch_size)
            raise UserError(
                f"{self.cluster.replicas} replicas cannot each hold whole virtual batches of "
                f"{self.settings.virtual_batch_size}, as this whole-batch loss needs. Use fewer, "
                f"or start a run with --gin_bindings=VIRTUAL_BATCH_SIZE={size}"
            )
        return option

    def too_large_error(self, cause: str, limit: int, is_resume: bool) -> UserError:
        """The refusal of a virtual batch, where a replica may hold only `limit` examples."""
        smallest = min(self.options())
        is_settable = self.settings.replica_batch(self.cluster.replicas) % smallest == 0
        binding = f"--gin_bindings=VIRTUAL_BATCH_SIZE={self.largest_virtual_batch_within(limit)}"
        fix = f"or give it smaller ones, which changes the result: {binding}"
        if is_resume:
            fix = f"or start a new run from this one with Settings.init_from and {binding}"
        return UserError(
            f"{cause}, but the model sees virtual batches of {self.settings.virtual_batch_size} "
            f"examples together, for which a replica must hold {smallest} at once. Set "
            f"MICROBATCH_SIZE = {smallest if is_settable else None}, {fix}"
        )

    def largest_virtual_batch_within(self, limit: int) -> int:
        """The largest virtual batch, up to the present one, that replicas hold whole in `limit`."""
        replica_batch_size = self.settings.replica_batch(self.cluster.replicas)
        limit = min(limit, self.settings.virtual_batch_size or limit)
        return max(size for size in divisors(replica_batch_size) if size <= limit)

    def _layouts(self, virtual_batch_size: int, spans_replicas: bool) -> list[BatchLayout]:
        """One for each possible number of replica groups, from the fewest up."""
        training_input = self.training_input
        count = self.settings.global_batch_size // virtual_batch_size
        return [
            BatchLayout(
                global_batch_size=self.settings.global_batch_size,
                virtual_batch_size=virtual_batch_size,
                replicas=self.cluster.replicas,
                hosts=self.cluster.hosts,
                replica_groups=groups,
                spans_replicas=spans_replicas,
                input_works_on_batches=training_input.works_on_batches,
                sorts_standard_input=training_input.works_on_batches
                and not training_input.has_own_dataset,
                input_reorders=training_input.reorders,
            )
            for groups in divisors(math.gcd(self.cluster.replicas, count))
            if groups % math.gcd(self.cluster.hosts, count) == 0
            and virtual_batch_size % (self.cluster.replicas // groups) == 0
        ]

    def _require_one_virtual_batch_for_queues(self) -> None:
        facts = self.network.training_facts
        global_batch_size = self.settings.global_batch_size
        is_divided = self.settings.virtual_batch_size not in (None, global_batch_size)
        if is_divided and not facts.can_average_statistics:
            names = abridged([variable.name for variable in facts.statistics], 3)
            raise UserError(
                f"The model keeps counts or a queue of its examples (among {names}), which cannot "
                "be averaged over virtual batches. Pass "
                f"--gin_bindings=VIRTUAL_BATCH_SIZE={global_batch_size}"
            )
