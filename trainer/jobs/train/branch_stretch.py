"""What `branch` asks of `train`: to do some of another run's steps again, and then to stop."""

import dataclasses

from data_io.base.errors import UserError
from trainer.store.history import Period
from trainer.store.record import Parent


@dataclasses.dataclass(frozen=True)
class BranchStretch:
    """The steps of a branch that lie in one of its parent's periods."""

    parent: Parent
    parents_period: Period
    last_step: int

    def require_as_in_parent(self, period: Period) -> None:
        """Raises UserError if the task or the validation data is not what the parent then had."""
        if changes := list(period.scoring_changes_from(self.parents_period)):
            heading = (
                f"This differs from what {self.parent.model_dir} had at step {self.last_step:,}:"
            )
            fix = "Restore it, or branch at the step of a checkpoint."
            raise UserError("\n  ".join([heading, *changes]) + f"\n{fix}")


def require_whole_branch(folder: str, parent: Parent | None, step: int) -> None:
    """Raises UserError for a branch that has not yet come to the step at which it is to part."""
    if parent and step < parent.step:
        raise UserError(
            f"{folder} is to branch from {parent.model_dir} at step {parent.step:,}, and is only "
            f"at step {step:,}. Run `branch` again, or delete it."
        )
