"""Input on a TPU pod, whose hosts read the bucket with settings that Lockstep cannot change.

Their client fetches a whole block for any read, however short. So each host either reads the data
once and keeps it, or reads it in strips about as long as a block.
"""

import dataclasses

from data_io.order import RUN_BYTES
from data_io.sources import sizes
from data_io.sources.options import InputOptions
from data_io.sources.source import Source
from data_io.storage import remote
from trainer.settings import Settings

# A pod's hosts have 188 GB or more. Past this size, the order's strips are over half a block long.
_CACHE_BYTES = 32 << 30
_FRACTION_OF_A_BLOCK = 0.9  # Records differ in size, and a strip just over a block costs two.


def fit_input_options(options: InputOptions) -> InputOptions:
    """Replaces the defaults that suit one machine. What the user has changed stays."""
    if options.block_bytes is None:
        options = dataclasses.replace(options, block_bytes=remote.DEFAULT_BLOCK_BYTES)
    if options.block_bytes and options.cache_bytes == InputOptions.cache_bytes:
        options = dataclasses.replace(options, cache_bytes=_CACHE_BYTES)
    return options


def fit_settings(settings: Settings, train: Source | None) -> Settings:
    """Fits the input options to a pod, and lengthens the strips of data that no host can keep."""
    if settings.input.service:  # Its workers do the reading, and Lockstep starts those.
        return settings
    options = fit_input_options(settings.input)
    run_bytes = settings.run_bytes
    if (
        train is not None
        and not sizes.fits_in(train, options.cache_bytes)
        and run_bytes == RUN_BYTES
    ):
        run_bytes = max(run_bytes, int(_FRACTION_OF_A_BLOCK * (options.block_bytes or 0)))
    return dataclasses.replace(settings, input=options, run_bytes=run_bytes)
