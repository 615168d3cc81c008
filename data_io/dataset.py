"""Opening whatever `--data` names, and choosing the splits to train and validate on."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from data_io.base.console import say
from data_io.base.errors import Faults, UserError, abridged
from data_io.base.splits import TEST, TRAIN, VALIDATION, split_named
from data_io.base.text import as_meant
from data_io.base.typed import Fraction, Whole, check_fields
from data_io.discover import understand, understand_frame
from data_io.formats.listing import Listing
from data_io.hints import SIXTEEN_BITS, BoxFrame, ColumnKind, Hints, Layout, refuse_doubt
from data_io.inspection.account import Account
from data_io.packing import image_cache
from data_io.schema import MASK, Schema
from data_io.sources import groups, holdout
from data_io.sources.arrays.source import ArraySource
from data_io.sources.joined import Joined
from data_io.sources.source import Source
from data_io.sources.tfrecord.schemas import RecordFields
from data_io.sources.views import Renumbered
from data_io.storage import files
from data_io.tabular.parts import is_frame


class DataFrame(Protocol):
    """Of pandas or Polars, or an Arrow table."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


# A path, a table or arrays by name in memory, or a dataset.
Data: TypeAlias = str | os.PathLike[str] | DataFrame | Mapping[str, np.ndarray] | tf.data.Dataset
T = TypeVar("T")
_SKIPPED_SHOWN = 20


@dataclasses.dataclass(frozen=True)
class DataOptions:
    train_splits: Sequence[str] = (TRAIN,)
    holdout: Fraction = holdout.DEFAULT_FRACTION  # The share to validate on, if no split is left.
    skip_bad: bool = False
    skip_budget: Whole | None = None
    fields: RecordFields = dataclasses.field(default_factory=RecordFields)
    # These four are for data that is unclear. `Hints` says what they mean.
    layout: Layout | None = None
    images: str | None = None
    box_frame: BoxFrame | None = None
    pixel_range: tuple[float, float] | None = None
    group: str | None = None  # A column, or a pattern of file names. A group stays in one split.
    mask_ignore: Whole | None = None  # The value of pixels that count for nothing.
    # Other data to train on, each with its share of the batches.
    mix: Mapping[str, Fraction] = dataclasses.field(default_factory=dict)
    # How to read those of a table's columns that do not tell it themselves.
    columns: Mapping[str, ColumnKind] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        check_fields(self)
        if self.images:  # A stored run may be opened from another folder.
            object.__setattr__(self, "images", files.absolute(os.fspath(self.images)))
        mix = {files.absolute(os.fspath(path)): share for path, share in self.mix.items()}
        object.__setattr__(self, "mix", mix)
        if sum(self.mix.values()) >= 1 or 0 in self.mix.values():
            raise UserError(
                f"The shares of --mix are {abridged(self.mix.values())}. Make each more than 0, "
                "and leave some of the whole, which is 1, to --data."
            )
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise UserError(
                f"DataOptions.pixel_range is {self.pixel_range}. Give black first, as in (0, 4096)."
            )

    def hints(self) -> Hints:
        return Hints(
            self.layout,
            self.images,
            self.box_frame,
            self.pixel_range,
            group=self.group,
            mask_ignore=self.mask_ignore,
            columns=self.columns,
        )

    def faults(self) -> Faults:
        return Faults(self.skip_bad, self.skip_budget)


def for_other_data(hints: Hints, trained: Schema) -> Hints:
    """To evaluate on. Its pixels are scaled as those of training were."""
    return dataclasses.replace(
        hints,
        is_other_data=True,
        legend=trained.legend,
        trained=trained if trained.is_table else None,
        pixel_range=trained.pixel_range or hints.pixel_range or SIXTEEN_BITS,
    )


def open_splits(
    data: Data, options: DataOptions, faults: Faults | None = None, hints: Hints | None = None
) -> dict[str, Source]:
    """The splits that the data has. Loose images are packed into the cache, once.

    A caller that passes `faults` reports them too.
    """
    if isinstance(data, Mapping):
        return groups.marked({TRAIN: ArraySource.from_memory(data)}, hints or options.hints())
    return open_with_account(data, options, faults, hints)[0]


def open_with_account(
    data: Data, options: DataOptions, faults: Faults | None = None, hints: Hints | None = None
) -> tuple[dict[str, Source], Account]:
    collected, hints = faults or options.faults(), hints or options.hints()
    if is_frame(data):
        account = understand_frame(data, collected, hints)
    elif isinstance(data, str | os.PathLike):
        account = understand(os.fspath(data), options.fields, collected, hints)
    else:
        raise UserError(
            f"The data is a {type(data).__name__}. Give a path, a DataFrame or a dict of arrays, "
            "or give tf.data.Datasets for both training and evaluation."
        )
    found = account.found
    sources = image_cache.open_listing(found, collected) if isinstance(found, Listing) else found
    sources = {name: s for name, s in sources.items() if not s.has_one_length or len(s)}
    if faults is None:
        collected.check_budget(sum(len(s) for s in sources.values() if s.has_one_length))
        report_skipped(collected)
        if not sources:
            raise UserError(f"{data} holds no examples.")
        for source in sources.values():
            if source.needs_packing:
                raise UserError(
                    f"{source.needs_packing}. Run `lockstep pack` on it, and use the result."
                )
    return groups.marked(sources, hints), account


def report_skipped(faults: Faults) -> None:
    if faults.found:
        more = len(faults.found) > _SKIPPED_SHOWN
        rest = ["... `lockstep inspect --verify` lists the rest."] if more else []
        lines = [
            f"Skipped {len(faults.found):,} bad examples:",
            *faults.found[:_SKIPPED_SHOWN],
            *rest,
        ]
        say("\n  ".join(lines))


def for_training(splits: Mapping[str, Source], options: DataOptions) -> Source:
    """All that may be trained on, before any of it is held out."""
    if not options.train_splits:
        raise UserError("No split is named to train on. Pass --train_splits=train.")
    first, *others = (pick(splits, name) for name in options.train_splits)
    if not others:
        return first
    known = [x for split in (first, *others) if (x := split.group_numbers()) is not None]
    return groups.with_numbers(first.followed_by(others), np.concatenate(known) if known else None)


def own_validation(splits: Mapping[str, Source], options: DataOptions) -> Source | None:
    """The data's validation split, unless it is trained on. A test split never stands in."""
    trained_on = VALIDATION in map(split_named, options.train_splits)
    return None if trained_on else splits.get(VALIDATION)


def mixed(own: Source, others: Mapping[str, Source], shares: Mapping[str, float]) -> Joined:
    """With the fields of `own`. Classes are matched by name, and any new ones come last."""
    names = (name for source in (own, *others.values()) for name in source.schema.classes)
    like = dataclasses.replace(own.schema, classes=tuple(dict.fromkeys(names)))
    if new := like.classes[len(own.schema.classes) :]:
        _require_really_new(new, own.schema.classes)
        say(f"Only the data of --mix has these classes, which are added: {abridged(new, 8)}.")
    parts = [conform(source, like, path) for path, source in {"--data": own, **others}.items()]
    return Joined(parts, [1 - sum(shares.values()), *(shares[path] for path in others)])


def _require_really_new(new: Sequence[str], own: Sequence[str]) -> None:
    """One class under two names would be learnt as two."""
    fix = "Give each class the same name in both"
    spellings = {as_meant(name): name for name in own}
    for name in new:
        if other := spellings.get(as_meant(name)):
            refuse_doubt(f"--mix has the class '{name}', and --data has '{other}'", fix)
    if own and all(map(str.isdecimal, new)) != all(map(str.isdecimal, own)):
        refuse_doubt(
            f"--mix has the classes {abridged(new, 5)}, and --data has {abridged(own, 5)}: one "
            "numbers its classes, and the other names them",
            fix,
        )


def pick(splits: Mapping[str, T], name: str | None) -> T:
    """The named split. Without a name, the one that is meant for evaluation."""
    if name is None:
        return splits[next(split for split in (VALIDATION, TEST, TRAIN) if split in splits)]
    if (split := split_named(name) or name) not in splits:
        raise UserError(
            f"The data has no split '{name}'. It has: {abridged(splits)}. Choose one with "
            "--train_splits for training, or --split for evaluation."
        )
    return splits[split]


def conform(source: Source, like: Schema, called: str = "the evaluation data") -> Source:
    """Other data with the fields and class numbers of the schema that was trained on."""
    source = source.select(like.fields)
    for name, field in source.schema.fields.items():
        trained = like.fields[name]
        is_label = source.schema.stored_labels and name.endswith("label")
        if field.shape != trained.shape or (
            not is_label and (field.dtype == "string") != (trained.dtype == "string")
        ):
            raise UserError(
                f"'{name}' is {field} in {called}, and {trained} in training. "
                "Use data of the same form."
            )
    own = source.schema
    if MASK in like.fields and own.legend and like.legend:
        names, trained_names = own.legend.names, like.legend.names
        if names != trained_names[: len(names)]:
            raise UserError(
                f"The masks of {called} have the classes {abridged(names)}, and those of training "
                f"have {abridged(trained_names)}. Give both the same list of classes."
            )
    if like.classes and own.classes and own.classes != like.classes and own.label_field:
        return Renumbered(source, like.classes)
    return source
