"""Which replica holds which example."""

import math

import hypothesis
import numpy as np
from hypothesis import strategies as st

from data_io.virtual_batches import BatchLayout
from trainer.settings import divisors


@st.composite
def layouts(draw):
    global_batch_size = draw(st.sampled_from([8, 12, 24, 60, 64, 96]))
    size = draw(st.sampled_from(divisors(global_batch_size)))
    replicas = draw(st.sampled_from(divisors(global_batch_size)))
    hosts = draw(st.sampled_from(divisors(replicas)))
    count = global_batch_size // size
    groups = [n for n in divisors(math.gcd(replicas, count)) if n % math.gcd(hosts, count) == 0]
    groups = [n for n in groups if size % (replicas // n) == 0]
    return BatchLayout(
        global_batch_size=global_batch_size,
        virtual_batch_size=size,
        replicas=replicas,
        hosts=hosts,
        replica_groups=draw(st.sampled_from(groups)),
        spans_replicas=draw(st.booleans()),
    )


@hypothesis.settings(max_examples=300)
@hypothesis.given(layouts())
def test_the_pieces_that_a_group_holds_at_one_time_are_one_virtual_batch(layout):
    seen = []
    for group in range(layout.replica_groups):
        members = [n for n in range(layout.replicas) if layout.group_of(n) == group]
        pieces = [layout.offsets_of_replica(n).reshape(-1, layout.piece_size) for n in members]
        for together in np.concatenate(pieces, axis=1):
            first = together.min()
            expected = np.arange(first, layout.global_batch_size, layout.count)
            assert sorted(together) == expected.repeat(layout.copies).tolist()
            seen.append(first)
    assert sorted(seen) == list(range(layout.count))


@hypothesis.given(layouts())
def test_a_host_reads_all_that_its_replicas_hold_and_no_more(layout):
    for host in range(layout.hosts):
        read = layout.offsets_of_shard(layout.reading_context(host))
        assert set(layout.offsets_of_host(host, layout.piece_size)) == set(read)
