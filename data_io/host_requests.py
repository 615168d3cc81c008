"""Which examples one host reads. It asks a `Source` for them in *requests* of many at a time.

Of n hosts, each takes every n-th position. Together they hold the same global batch whatever n is,
and whatever the batch size.

Large data is ordered in *strips* of neighbouring records. A *window* of 768 strips is in use at a
time, one in each *lane*, and consecutive positions go round the lanes (`order` has a picture). If n
divides 768, every n-th position means every n-th lane. A request that covers one window then
consists of whole strips, which the source fetches in one long read each.
"""

import tensorflow as tf

from data_io.order import Order

_FOREVER = 1 << 62


def training_requests(
    context: tf.distribute.InputContext,
    order: Order,
    start: int,
    request_size: int,
    max_request_size: int | None = None,
) -> tf.data.Dataset:
    """Lists what this host trains on: every n-th position, where n is the number of hosts.

    Args:
        context: Which host this is, of how many.
        order: The function from positions to examples.
        start: The first position of the stream that is still to be trained on.
        request_size: The size of a request if the order has no strips. With strips, a request is
            this host's part of one window.
        max_request_size: Roughly the largest request. A larger window is asked for in pieces.

    Returns:
        An endless dataset of (positions, indexes), two int64 vectors.
    """
    host = context.input_pipeline_id
    hosts = context.num_input_pipelines
    # Each request covers a span of consecutive positions, and the spans start afresh in each cycle.
    if order.run_length > 1:  # That is the number of records in a strip.
        span = order.window
        cycle = order.size  # Windows are counted from the start of an epoch.
        if max_request_size is not None:
            records_per_lane = max(1, max_request_size * hosts // order.lanes)
            span = min(span, records_per_lane * order.lanes)
    else:
        span = cycle = request_size * hosts
    spans_per_cycle = -(-cycle // span)

    def request(span_number: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        cycle_start = span_number // spans_per_cycle * cycle
        span_start = cycle_start + span_number % spans_per_cycle * span
        span_end = tf.minimum(span_start + span, cycle_start + cycle)
        span_start = tf.maximum(span_start, start)
        first_for_host = span_start + (host - span_start) % hosts
        positions = tf.range(tf.minimum(first_for_host, span_end), span_end, hosts)
        return positions, order.indexes(positions)

    first_span = start // cycle * spans_per_cycle + start % cycle // span
    requests = tf.data.Dataset.range(first_span, _FOREVER).map(request)
    return requests.filter(lambda positions, _: tf.size(positions) > 0)


def evaluation_requests(
    context: tf.distribute.InputContext, size: int, chunk: int, batch_size: int = 1
) -> tf.data.Dataset:
    """Lists what this host evaluates: its contiguous part of `size` examples, which may be empty.

    The parts are whole batches, so that each batch has the same examples for any number of hosts.

    Returns:
        A dataset of (tags, indexes), with up to `chunk` in each. An example's tag is its index.
    """
    host = context.input_pipeline_id
    hosts = context.num_input_pipelines
    batch_count = -(-size // batch_size)
    first = batch_count * host // hosts * batch_size
    end = min(size, batch_count * (host + 1) // hosts * batch_size)

    def request(start: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        indexes = tf.range(start, tf.minimum(start + chunk, end))
        return indexes, indexes

    return tf.data.Dataset.range(first, end, chunk).map(request)


def stop_at(requests: tf.data.Dataset, stop: int) -> tf.data.Dataset:
    """Drops the positions from `stop` on, or prefetching could read a whole epoch in vain."""

    def trim(positions: tf.Tensor, indexes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        is_needed = positions < stop
        return positions[is_needed], indexes[is_needed]

    return requests.take_while(lambda positions, _: positions[0] < stop).map(trim)
