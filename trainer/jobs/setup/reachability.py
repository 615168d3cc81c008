"""Refusing data that a pod's hosts or the tf.data service would have to read, and could not."""

import shlex

from data_io.base.errors import UserError
from data_io.dataset import Data
from data_io.sources import protocols
from data_io.sources.source import Source
from data_io.storage import cache_folder, gfile, s3
from trainer.jobs.setup.sources import data_path
from trainer.settings import Settings

_PACKED_IN_A_BUCKET = "gs://BUCKET/PACKED"


def require_reachable(
    source: Source, settings: Settings, data: Data | None, *, remote_hosts: bool
) -> None:
    """Refuses a source that the machines which run the input pipeline could not read.

    Args:
        source: The opened data.
        settings: They say whether the tf.data service is used, and which data is mixed in.
        data: What `source` was opened from, for the command that the refusal suggests.
        remote_hosts: Whether the input runs on a pod's hosts.
    """
    is_in_s3 = any(map(s3.is_s3, [source.where(0), *settings.data.mix]))
    if is_in_s3 and (remote_hosts or settings.input.service):
        raise UserError(
            "Data in S3 is read by Python, which a TPU pod or the tf.data service cannot run. Copy "
            "it to gs://, or for the service mount the bucket as a folder on every machine."
        )
    if source.needs_python and (remote_hosts or settings.input.service):
        output = _PACKED_IN_A_BUCKET if remote_hosts else "PACKED"
        raise UserError(
            "Arrays and text are read by Python, as tables are, which a TPU pod or the tf.data "
            "service cannot run. Pack them first: "
            f"lockstep pack --input={shlex.quote(data_path(data) or 'ARRAYS')} --output={output}"
        )
    if remote_hosts and protocols.unlisted_parts(source):
        shards = getattr(source, "shards", ())
        if not all(gfile.is_in_gcs(str(shard.index.entries_path)) for shard in shards):
            raise UserError(
                f"The index of these {len(source):,} records is too large to send to a pod, whose "
                "hosts cannot read it on this machine. Set LOCKSTEP_CACHE=gs://BUCKET/cache."
            )
    if remote_hosts and not all(map(gfile.is_in_gcs, [source.where(0), *settings.data.mix])):
        path = str(data_path(data))
        raise UserError(
            f"A pod's hosts cannot read {path} on this machine. Put it in a bucket: "
            f"lockstep pack --input={shlex.quote(path)} --output={_PACKED_IN_A_BUCKET}"
        )


def require_reachable_cache(settings: Settings, *, remote_hosts: bool) -> None:
    """Like `require_reachable`, for the rows of a task's sequences, which are in the cache."""
    root = cache_folder.cache_root()
    if (remote_hosts and not gfile.is_in_gcs(root)) or (settings.input.service and s3.is_s3(root)):
        raise UserError(
            f"Sequences are read from the cache, and the machines that run the input cannot read "
            f"{root}. Set LOCKSTEP_CACHE=gs://BUCKET/cache."
        )
