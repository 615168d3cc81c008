"""A source needs three methods, and may override the optional members by name alone."""

import numpy as np
import pytest

from data_io.base.errors import UserError
from data_io.base.optional import with_defaults
from data_io.schema import Field, Schema
from data_io.sources import groups, protocols, sizes, subsets
from data_io.sources.options import InputOptions
from data_io.sources.source import Source


class Numbers(Source):
    schema = Schema({"label": Field("int64")}, ("even", "odd"))

    def __len__(self):
        return 5

    def fingerprint(self):
        return "numbers"

    def read(self, requests, options):
        return requests.map(lambda tags, indexes: (tags, {"label": indexes % 2}))


class TunedNumbers(Numbers):
    def examples_a_request(self, *arguments):
        return min(2, super().examples_a_request(*arguments))

    def class_counts(self):
        return super().class_counts() | {"none": 0}

    def stored(self, indexes=None):
        assert self.stored_schema.fields["label"].raw
        return super().stored(indexes)

    def storage(self):
        return super().storage() | {"tuned": True}


def test_a_source_with_three_methods_gets_every_default():
    source = Numbers()
    assert protocols.class_counts(source) == {"even": 3, "odd": 2}
    assert protocols.group_numbers(source) is None
    assert protocols.stored_schema(source).fields["label"].raw
    assert len(list(with_defaults(source, protocols.Packable).stored())) == 5
    assert sizes.block_bytes(source, InputOptions()) == 0
    assert sizes.fits_in(source, 1000) and not sizes.fits_in(source, 10)
    with pytest.raises(UserError, match="needs packed data"):
        with_defaults(source, protocols.Storage).followed_by([source])


def test_overrides_are_found_by_name_and_may_call_super():
    source = TunedNumbers()
    assert sizes.examples_per_request(source, InputOptions()) == 2
    assert [len(indexes) for indexes, _ in source.scan()] == [2, 2, 1]
    assert protocols.class_counts(source) == {"even": 3, "odd": 2, "none": 0}
    assert len(list(with_defaults(source, protocols.Packable).stored([1, 3]))) == 2
    assert with_defaults(source, protocols.Storage).storage() == {"tuned": True}


def test_groups_that_are_attached_to_any_source_show_through_a_view():
    grouped = groups.with_group_numbers(Numbers(), np.array([7, 7, 8, 8, 9], np.uint64))
    assert protocols.group_numbers(subsets.subset(grouped, np.array([1, 4]))).tolist() == [7, 9]
