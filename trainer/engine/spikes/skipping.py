"""`Settings.skip_steps_over`: leaving out an update whose gradient is too large."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from trainer.cluster import replicas


def is_within_limit(norm: tf.Tensor, is_finite: tf.Tensor | bool, limit: float) -> tf.Tensor:
    """Whether to apply an update. Call it within `strategy.run`.

    Args:
        norm: That of the global batch's gradient.
        is_finite: False if float16 has overflowed, in which case `norm` is 0.
        limit: The greatest norm that is applied.
    """
    is_allowed = is_finite & tf.math.is_finite(norm) & (norm <= limit)
    # Two machines may round a norm differently, and must still make the same choice.
    return replicas.all_reduce_sum(tf.where(is_allowed, 0.0, 1.0)) == 0


def conditional_restorer(
    strategy: tf.distribute.Strategy, variables: Sequence[tf.Variable]
) -> Callable[[tf.Tensor], None]:
    """Returns a function that, if its argument is true, restores the variables' present values.

    A skipped step must also leave no trace in what the forward pass sets, such as BatchNorm's
    statistics.
    """
    if not variables:
        return lambda is_skipped: None

    def read() -> list[tf.Tensor]:
        return [variable.read_value() for variable in variables]

    def restore(is_skipped: tf.Tensor, before: list[tf.Tensor]) -> None:
        pairs = zip(before, read(), strict=True)
        replicas.assign(variables, [tf.where(is_skipped, old, new) for old, new in pairs])

    before = strategy.run(read)
    return lambda is_skipped: strategy.run(restore, (is_skipped, before))
