"""A class overrides an optional protocol's defaults by name, and can reach them with `super()`."""

import dataclasses

import pytest

from data_io.base.optional import inherit_matching, with_defaults


class Greeting:
    punctuation = "."

    def greet(self):
        return f"Hello from {self.name}"

    def part(self):
        return "Goodbye"


class Counting:
    def count(self):
        return 0


class Base:
    name = "base"

    def __init_subclass__(cls, **options):
        super().__init_subclass__(**options)
        inherit_matching(cls, [Greeting, Counting])


def test_a_class_without_the_members_gets_defaults_that_see_the_instance():
    class Plain(Base):
        name = "plain"

    assert not hasattr(Plain, "greet")
    assert with_defaults(Plain(), Greeting).greet() == "Hello from plain"
    assert with_defaults(Plain(), Greeting).punctuation == "."


def test_members_match_by_name_even_without_the_base_class():
    class Unrelated:
        def greet(self):
            return "Hi"

    view = with_defaults(Unrelated(), Greeting)
    assert (view.greet(), view.part()) == ("Hi", "Goodbye")


def test_a_subclass_calls_super_and_inherits_only_the_matching_protocol():
    class Loud(Base):
        def greet(self):
            return super().greet().upper()

    assert with_defaults(Loud(), Greeting).greet() == "HELLO FROM BASE"
    assert not hasattr(Loud, "count")


def test_a_grandchild_calls_super_through_its_parent_and_past_it():
    class Parent(Base):
        def greet(self):
            return f"{super().greet()}!"

    class Child(Parent):
        def greet(self):
            return f"{super().greet()}?"

        def count(self):
            return super().count() + 1

    assert with_defaults(Child(), Greeting).greet() == "Hello from base!?"
    assert with_defaults(Child(), Counting).count() == 1


@pytest.mark.parametrize("mixin_first", [True, False])
def test_a_mixin_calls_super(mixin_first):
    class Mixin:
        def count(self):
            return super().count() + 1

    mixed = type("Mixed", (Mixin, Base) if mixin_first else (Base, Mixin), {})
    assert with_defaults(mixed(), Counting).count() == 1


def test_an_instance_attribute_overrides_a_default():
    instance = Base()
    instance.punctuation = "!"
    assert with_defaults(instance, Greeting).punctuation == "!"
    assert with_defaults(Base(), Greeting).punctuation == "."


def test_a_dataclass_overrides_with_fields_and_gains_no_others():
    @dataclasses.dataclass
    class Configured(Base):
        name: str
        punctuation: str = "!"

        def greet(self):
            return super().greet() + self.punctuation

    assert with_defaults(Configured("me", "?"), Greeting).greet() == "Hello from me?"
    assert dataclasses.asdict(Configured("me")) == {"name": "me", "punctuation": "!"}


def test_an_error_in_a_property_is_not_taken_for_a_missing_member():
    class Broken(Base):
        @property
        def punctuation(self):
            return self.misspelt

    with pytest.raises(AttributeError, match="misspelt"):
        _ = with_defaults(Broken(), Greeting).punctuation


def test_parents_that_gained_protocols_in_different_orders_can_be_combined():
    class Counts(Base):
        def count(self):
            return super().count() + 1

    class CountsThenGreets(Counts):
        punctuation = "!"

    class Both(Base):
        def greet(self):
            return super().greet().upper()

        def count(self):
            return super().count() + 10

    class Combined(CountsThenGreets, Both):
        pass

    combined = Combined()
    assert (combined.count(), combined.greet(), combined.punctuation) == (
        11,
        "HELLO FROM BASE",
        "!",
    )
