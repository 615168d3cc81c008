"""Two of TensorFlow's conveniences that cost more here than they give."""

import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph_config


def untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turns off tf.data's tuner, and makes AUTOTUNE mean the cores of the host that runs it.

    The tuner's thread can miss its cancellation, and then ending an iterator takes up to a minute.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    options.autotune.initial_parallelism = 1 << 16
    return dataset.with_options(options)


def skip_autograph(package: str) -> None:
    """For a package that never branches on a tensor in Python. Rewriting it would slow each start.

    The public `do_not_convert` would also turn AutoGraph off for the user's code below it.
    """
    autograph_config.CONVERSION_RULES += (autograph_config.DoNotConvert(package),)
