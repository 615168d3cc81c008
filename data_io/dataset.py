"""Opening whatever `--data` names, and choosing the splits to train and validate on."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from data_io.base.console import say
from data_io.base.errors import Faults, UserError, abridged
from data_io.base.optional import with_defaults
from data_io.base.splits import TEST, TRAIN, VALIDATION, split_named
from data_io.base.text import loose_spelling
from data_io.base.typed import NonNegativeInt, ProportionBelowOne, check_fields
from data_io.discover import open_dataframe, open_path
from data_io.formats.listing import Listing
from data_io.hints import SIXTEEN_BITS, BoxFrame, ColumnKind, Hints, Layout, refuse_ambiguity
from data_io.inspection.account import Account
from data_io.packing import image_cache
from data_io.schema import MASK, Schema
from data_io.sources import groups
from data_io.sources.arrays.source import ArraySource
from data_io.sources.joined import Joined
from data_io.sources.protocols import Columnar, Packable, Storage, group_numbers, metadata
from data_io.sources.source import Source
from data_io.sources.tfrecord.schemas import RecordFields
from data_io.sources.views import Renumbered
from data_io.splitting import choosing, plan
from data_io.storage import files
from data_io.tabular.parts import is_dataframe


class DataFrame(Protocol):
    """A DataFrame of pandas or Polars, or an Arrow table."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


# A path, a table in memory, arrays by name, or a dataset.
Data: TypeAlias = str | os.PathLike[str] | DataFrame | Mapping[str, np.ndarray] | tf.data.Dataset
T = TypeVar("T")
_MAX_SKIPPED_LISTED = 20


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """How to read the data, and which of it to train on.

    Attributes:
        train_splits: The splits to train on.
        holdout: The fraction of the training data to validate on, if there is no validation split.
        holdout_by: 'auto' looks for groups and for drift over time, and 'random' does not. The name
            of a column holds out the rows that are latest by it.
        score_trained_examples: Whether to score validation examples that are trained on as well.
        skip_bad: Whether to leave bad examples out, in place of stopping.
        skip_budget: The most bad examples that may be left out. None suits the size of the data.
        fields: The keys of TFRecords whose schema is not recognised.
        layout: The data's format, where several would fit.
        images: The folder that holds the images which annotations name.
        box_frame: Whose size boxes go by, where an image and its annotation state different ones.
        pixel_range: For images of over 8 bits, the value of black and the first one beyond white.
        group: A column, or a pattern of file names, that gives groups. A group stays in one split.
        mask_ignore: The value of the mask pixels that do not count.
        mix: Other data to train on, by path, each with its fraction of the training examples.
        columns: How to read those of a table's columns whose values do not show it.
        missing_values: For some of a table's columns, the texts that stand for a missing value.
        encoding: How text files were saved, if not as UTF-8 or as UTF-16 with its mark.

    Raises:
        UserError: If a value has the wrong type or is out of range.
    """

    train_splits: Sequence[str] = (TRAIN,)
    holdout: ProportionBelowOne = choosing.DEFAULT_FRACTION
    skip_bad: bool = False
    skip_budget: NonNegativeInt | None = None
    fields: RecordFields = dataclasses.field(default_factory=RecordFields)
    layout: Layout | None = None
    images: str | None = None
    box_frame: BoxFrame | None = None
    pixel_range: tuple[float, float] | None = None
    group: str | None = None
    mask_ignore: int | None = None
    mix: Mapping[str, ProportionBelowOne] = dataclasses.field(default_factory=dict)
    columns: Mapping[str, ColumnKind] = dataclasses.field(default_factory=dict)
    missing_values: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    encoding: str | None = None
    holdout_by: str = plan.AUTO
    score_trained_examples: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        # Paths are made absolute, since a stored run may be opened from another folder.
        if self.images:
            object.__setattr__(self, "images", files.absolute(os.fspath(self.images)))
        mix = {files.absolute(os.fspath(path)): fraction for path, fraction in self.mix.items()}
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
        """Returns those of the options that the readers of formats need."""
        return Hints(
            layout=self.layout,
            images=self.images,
            box_frame=self.box_frame,
            pixel_range=self.pixel_range,
            group=self.group,
            mask_ignore=self.mask_ignore,
            columns=self.columns,
            missing_values=self.missing_values,
            encoding=self.encoding,
        )

    def faults(self) -> Faults:
        """Returns a new collector of bad examples, which skips or refuses them as asked."""
        return Faults(self.skip_bad, self.skip_budget)


def hints_for_other_data(hints: Hints, trained: Schema) -> Hints:
    """Returns hints with which data to evaluate or predict on is read as the training data was."""
    return dataclasses.replace(
        hints,
        is_other_data=True,
        mask_palette=trained.legend,
        training_schema=trained if trained.is_table else None,
        stored_schema=None,
        pixel_range=trained.pixel_range or hints.pixel_range or SIXTEEN_BITS,
    )


def open_splits(
    data: Data, options: DataOptions, faults: Faults | None = None, hints: Hints | None = None
) -> dict[str, Source]:
    """Returns a source for each split that the data has. Loose images are packed into the cache.

    Args:
        data: A path, a DataFrame, or a dict of arrays.
        options: How to read it.
        faults: Collects the bad examples. A caller that passes this must report them too, and gets
            the sources even if they are empty or cannot be read without packing.
        hints: Replaces `options.hints()`.

    Raises:
        UserError: If the data is not understood, is ambiguous or empty, or has bad examples that
            may not be skipped.
    """
    if isinstance(data, Mapping):
        splits = {TRAIN: ArraySource.from_memory(data)}
        return groups.attach_groups(splits, hints or options.hints())
    sources, _ = open_with_account(data, options, faults, hints)
    return sources


def open_with_account(
    data: Data, options: DataOptions, faults: Faults | None = None, hints: Hints | None = None
) -> tuple[dict[str, Source], Account]:
    """Does as `open_splits` for a path or a DataFrame, and also says what became of each file."""
    caller_reports_faults = faults is not None
    faults = faults or options.faults()
    hints = hints or options.hints()
    account = _open_path_or_frame(data, options, faults, hints)
    content = account.contents
    splits = image_cache.open_listing(content, faults) if isinstance(content, Listing) else content
    sources = {name: source for name, source in splits.items() if _known_length(source) != 0}
    if not caller_reports_faults:
        faults.check_budget(sum(_known_length(source) or 0 for source in sources.values()))
        report_skipped(faults)
        if not sources:
            raise UserError(f"{data} holds no examples.")
        for source in sources.values():
            if reason := with_defaults(source, Packable).needs_packing:
                raise UserError(f"{reason}. Run `lockstep pack` on it, and use the result.")
    return groups.attach_groups(sources, hints), account


def open_unpacked(
    data: Data, options: DataOptions, faults: Faults, hints: Hints
) -> dict[str, Source] | Listing:
    """Returns a source for each split, or a listing of loose images, without any checks."""
    if isinstance(data, Mapping):
        return {TRAIN: ArraySource.from_memory(data)}
    return _open_path_or_frame(data, options, faults, hints).contents


def describe(data: Data) -> str:
    """Returns what a message calls the data."""
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    return "The dict of arrays" if isinstance(data, Mapping) else "The DataFrame"


def _open_path_or_frame(data: Data, options: DataOptions, faults: Faults, hints: Hints) -> Account:
    if is_dataframe(data):
        return open_dataframe(data, faults, hints)
    if isinstance(data, str | os.PathLike):
        return open_path(os.fspath(data), options.fields, faults, hints)
    raise UserError(
        f"The data is a {type(data).__name__}. Give a path, a DataFrame or a dict of arrays. "
        "To validate on a tf.data.Dataset, train on one too."
    )


def _known_length(source: Source) -> int | None:
    """Returns the number of examples, or None if that depends on which fields will be selected."""
    return len(source) if with_defaults(source, Columnar).has_one_length else None


def report_skipped(faults: Faults) -> None:
    """Prints how many bad examples were skipped, and lists the first of them."""
    skipped = faults.descriptions
    if not skipped:
        return
    lines = [f"Skipped {len(skipped):,} bad examples:", *skipped[:_MAX_SKIPPED_LISTED]]
    if len(skipped) > _MAX_SKIPPED_LISTED:
        lines.append("... `lockstep inspect --verify` lists the rest.")
    say("\n  ".join(lines))


def pick_split(splits: Mapping[str, T], name: str | None) -> T:
    """Returns the named split. Without a name, it is validation, or else test, or else train.

    Raises:
        UserError: If the data has no split of that name.
    """
    if name is None:
        return splits[next(split for split in (VALIDATION, TEST, TRAIN) if split in splits)]
    split = split_named(name) or name
    if split not in splits:
        raise UserError(
            f"The data has no split '{name}'. It has: {abridged(splits)}. Choose one with "
            "--train_splits for training, or --split for evaluation."
        )
    return splits[split]


def training_source(splits: Mapping[str, Source], options: DataOptions) -> Source:
    """Returns the splits of `options.train_splits` as one source, before any of it is held out.

    Raises:
        UserError: If a split is missing, or several are named and their storage cannot join them.
    """
    if not options.train_splits:
        raise UserError("No split is named to train on. Pass --train_splits=train.")
    first, *others = (pick_split(splits, name) for name in options.train_splits)
    if not others:
        return first
    groups_by_split = [group_numbers(source) for source in (first, *others)]
    known_groups = [numbers for numbers in groups_by_split if numbers is not None]
    joined = with_defaults(first, Storage).followed_by(others)
    by_split = [metadata(source) for source in (first, *others)]
    joined = groups.with_metadata(
        joined, {name: np.concatenate([each[name] for each in by_split]) for name in by_split[0]}
    )
    return groups.with_group_numbers(joined, np.concatenate(known_groups) if known_groups else None)


def validation_source(splits: Mapping[str, Source], options: DataOptions) -> Source | None:
    """Returns the validation split, unless it is trained on. A test split never stands in."""
    is_trained_on = VALIDATION in map(split_named, options.train_splits)
    return None if is_trained_on else splits.get(VALIDATION)


def mix_sources(main: Source, others: Mapping[str, Source], shares: Mapping[str, float]) -> Joined:
    """Joins the data of `--mix` to that of `--data`.

    Args:
        main: The source from `--data`. The result has its fields, and its classes come first.
        others: The sources to mix in, by path. Their classes are matched by name.
        shares: The fraction of the training examples for each path. `main` gets the rest.

    Raises:
        UserError: If the fields differ in form, or a new class looks like one of `main`'s.
    """
    main_classes = main.schema.classes
    all_names = (name for source in (main, *others.values()) for name in source.schema.classes)
    schema = dataclasses.replace(main.schema, classes=tuple(dict.fromkeys(all_names)))
    if new_classes := schema.classes[len(main_classes) :]:
        _require_really_new(new_classes, main_classes)
        listed = abridged(new_classes, 8)
        say(f"Only the data of --mix has these classes, which are added: {listed}.")
    source_by_name = {"--data": main, **others}
    sources = [conform_to_schema(source, schema, name) for name, source in source_by_name.items()]
    return Joined(sources, [1 - sum(shares.values()), *(shares[path] for path in others)])


def _require_really_new(new_classes: Sequence[str], main_classes: Sequence[str]) -> None:
    """Refuses what looks like one class under two names, which would be learnt as two classes."""
    fix = "Give each class the same name in both"
    spellings = {loose_spelling(name): name for name in main_classes}
    for name in new_classes:
        if other_spelling := spellings.get(loose_spelling(name)):
            refuse_ambiguity(
                f"--mix has the class '{name}', and --data has '{other_spelling}'", fix
            )
    new_are_numbers = all(map(str.isdecimal, new_classes))
    main_are_numbers = all(map(str.isdecimal, main_classes))
    if main_classes and new_are_numbers != main_are_numbers:
        refuse_ambiguity(
            f"--mix has the classes {abridged(new_classes, 5)}, and --data has "
            f"{abridged(main_classes, 5)}: one numbers its classes, and the other names them",
            fix,
        )


def conform_to_schema(
    source: Source, trained: Schema, source_name: str = "the evaluation data"
) -> Source:
    """Returns other data with the fields and the class numbers of the data that was trained on.

    Args:
        source: The other data.
        trained: The schema of the training data.
        source_name: What messages call the other data.

    Raises:
        UserError: If a field is missing or has another form, or the classes cannot be matched.
    """
    source = source.select(trained.fields)
    schema = source.schema
    for name, field in schema.fields.items():
        trained_field = trained.fields[name]
        # Tasks get a stored label as an index, whether the files spell it as a name or a number.
        is_label = schema.stored_labels and name.endswith("label")
        differs_in_type = (field.dtype == "string") != (trained_field.dtype == "string")
        if field.shape != trained_field.shape or (differs_in_type and not is_label):
            raise UserError(
                f"'{name}' is {field} in {source_name}, and {trained_field} in training. "
                "Use data of the same form."
            )
    if MASK in trained.fields and schema.legend and trained.legend:
        names = schema.legend.names
        trained_names = trained.legend.names
        if names != trained_names[: len(names)]:
            raise UserError(
                f"The masks of {source_name} have the classes {abridged(names)}, and those of "
                f"training have {abridged(trained_names)}. Give both the same list of classes."
            )
    classes_differ = trained.classes and schema.classes and schema.classes != trained.classes
    if classes_differ and schema.label_field:
        return Renumbered(source, trained.classes)
    return source
