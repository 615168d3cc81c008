"""What `branch` asks of `train`: to do some of another run's steps again, and then to stop."""

import dataclasses
from collections.abc import Callable

from data_io.base.errors import UserError
from trainer.jobs.setup.assembly import Assembly
from trainer.store.history import Period
from trainer.store.record import Parent


@dataclasses.dataclass(frozen=True)
class BranchTarget:
    """How far one call of `train` is to take a branch."""

    parent: Parent
    last_step: int  # The parent's step, or an earlier one at which its settings changed.
    # Raises UserError unless this job would train and evaluate those steps as the parent did.
    require_as_in_parent: Callable[[Assembly, Period], None]


def require_whole_branch(folder: str, parent: Parent | None, step: int) -> None:
    """Raises UserError for a branch that has not yet come to the step at which it is to part."""
    if parent and step < parent.step:
        raise UserError(
            f"{folder} is to branch from {parent.model_dir} at step {parent.step:,}, and is only "
            f"at step {step:,}. Run `branch` again, or delete it."
        )
