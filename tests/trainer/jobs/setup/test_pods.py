"""Fitting the input options and the order to the hosts of a pod."""

import types

import pytest

from data_io.order import Order
from data_io.sources.options import InputOptions
from trainer import Settings
from trainer.jobs.setup import pods

RECORD_BYTES, BLOCK = 110_000, 64 << 20


def order_on_a_pod(records, **options):
    source = types.SimpleNamespace(fits_in=lambda size: records * RECORD_BYTES <= size)
    fitted = pods.fit_settings(Settings(input=InputOptions(**options)), source)
    return Order.for_records(records, 0, RECORD_BYTES, fitted.run_bytes)


def test_data_that_a_host_can_hold_keeps_the_order_of_other_hardware():
    assert order_on_a_pod(300_000) == Order.for_records(300_000, 0, RECORD_BYTES)


@pytest.mark.parametrize("records", [320_000, 1_281_167, 20_000_000])
def test_larger_data_comes_in_runs_that_nearly_fill_a_block(records):
    assert 0.44 * BLOCK < order_on_a_pod(records).run_length * RECORD_BYTES < BLOCK


def test_hosts_that_fetch_exactly_keep_the_order_at_any_size():
    assert order_on_a_pod(10**7, block_bytes=0) == Order.for_records(10**7, 0, RECORD_BYTES)
