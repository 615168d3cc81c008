"""Naming the classes of other people's TFRecords.

Names may come from the user, from a file beside the records, or from texts in the records, in that
order of preference. Where both a file and the records give them, the two are compared.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from data_io.base.console import say
from data_io.base.errors import UserError, abridged
from data_io.base.limits import MAX_CLASSES
from data_io.hints import Hints, refuse_ambiguity
from data_io.schema import BOX_LABEL, LABEL, Field
from data_io.sources.tfrecord.classes import class_files
from data_io.sources.tfrecord.classes.class_files import ClassFile
from data_io.sources.tfrecord.index import Index
from data_io.sources.tfrecord.schemas import RecordFields

NameByLabel = dict[int | str, str]  # Each class's name by its stored label, in class order.
_TextByLabel = Mapping[int | str, str | None]  # What the records call each label, if they agree.
_Dispute = Sequence[Any]  # A label, and two texts that the records have for it.
_BACKGROUND = re.compile(r"background|^bg$|^none$|unlabell?ed|^\?+$", re.I)


def name_classes(
    folder: str,
    fields: Mapping[str, Field],
    indexes: Sequence[Index],
    mapping: RecordFields,
    metadata_files: Sequence[str],
    hints: Hints,
) -> NameByLabel:
    """Returns the name of each class by its stored label. It may lack labels that records use.

    `fields` are those of a split that has labels. Without `hints.cross_checks`, a stored run keeps
    the classes that it began with.

    Raises:
        UserError: If the labels are not names, or two accounts of the classes disagree.
    """
    texts, disputes = _texts_in_records(indexes)
    if hints.cross_checks and not mapping.classes:
        _require_one_text_per_label(folder, disputes)
    if not texts:
        return {}
    numbers = [label for label in texts if isinstance(label, int)]
    if not numbers:
        return _name_string_labels(folder, texts, mapping.classes)
    if mapping.classes:
        return _number_names(list(map(str, mapping.classes)), mapping.first_label, numbers)

    if not hints.cross_checks and hints.stored_schema and hints.stored_schema.stored_labels:
        return dict(
            zip(hints.stored_schema.stored_labels, hints.stored_schema.classes, strict=False)
        )

    # ImageNet and the Object Detection API keep 0 for the background. Others count from 0.
    may_count_from_1 = (fields.get(LABEL) or fields[BOX_LABEL]).key.startswith("image/")
    first_label = mapping.first_label
    if class_file := class_files.read_class_file(metadata_files):
        names = _label_names(class_file, texts, first_label, may_count_from_1)
        if BOX_LABEL not in fields or 0 not in texts or 0 in names:
            _require_agreement(class_file.path, names, texts)
            return names
        if not texts[0]:  # Otherwise the records count from 0, and name their classes themselves.
            return _explain_class_0(folder, class_file.path, names, texts)
    if first_label is None:
        first_label = 1 if may_count_from_1 and min(numbers) > 0 else 0
    labels = sorted(numbers) if BOX_LABEL in fields else range(first_label, max(numbers) + 1)
    return _make_distinct({label: texts.get(label) or str(label) for label in labels})


def refuse_shifted_ids(
    used: Collection[Any], declared: Collection[Any], where: str, fix: str
) -> None:
    """Refuses class ids that fit the declared ones only if all of them are moved by one.

    Skipping the examples that do not fit would leave every other with its neighbour's name.
    """
    fits = [all(label + shift in declared for label in used) for shift in (0, -1, 1)]
    if not fits[0] and any(fits):
        refuse_ambiguity(
            f"{where} numbers its classes from {min(declared)} to {max(declared)}, and the labels "
            f"run from {min(used)} to {max(used)}, so every name may be off by one",
            fix,
        )


def _texts_in_records(indexes: Sequence[Index]) -> tuple[_TextByLabel, list[_Dispute]]:
    texts: dict[int | str, str | None] = {}
    disputes = [dispute for index in indexes for dispute in index.disputes]
    for index in indexes:
        for label, text in zip(index.stored_labels, index.label_texts, strict=True):
            earlier_text = texts.get(label, text)
            if earlier_text and text and earlier_text != text:
                disputes.append((label, earlier_text, text))
            texts[label] = text if earlier_text == text else None
    return texts, disputes


def _require_one_text_per_label(folder: str, disputes: Sequence[_Dispute]) -> None:
    for label, first, second in disputes:
        if first.casefold() != second.casefold():
            raise UserError(
                f"The records in {folder} call the label {label} both '{first}' and '{second}'. To "
                "go by the names, set RecordFields.label to their key, which ends in class/text. "
                "To go by the numbers, name those with RecordFields.classes."
            )


def _name_string_labels(
    folder: str, texts: _TextByLabel, user_classes: Sequence[str | int] | None
) -> NameByLabel:
    """Names the classes where the labels are themselves names."""
    if len(texts) > MAX_CLASSES:
        raise UserError(f"{folder} has over {MAX_CLASSES:,} classes. Map another label field.")
    labels = [str(label) for label in texts]
    for label in labels:
        has_control_characters = any(char < " " and char != "\t" for char in label)
        if not label.strip() or has_control_characters:
            raise UserError(
                f"The records in {folder} have the label {label[:20]!r}, which is not a name. If "
                "labels are raw or one-hot bytes, write them as whole numbers."
            )
    return {label: str(label) for label in user_classes or sorted(labels)}


def _label_names(
    class_file: ClassFile, texts: _TextByLabel, first_label: int | None, may_count_from_1: bool
) -> NameByLabel:
    """Returns a file's names by the labels that the records have for them."""
    path, names = class_file
    used = [int(label) for label in texts]
    if isinstance(names, dict):
        shift = 0 if first_label is None else first_label - int(min(names))
        return _make_distinct({int(label) + shift: name for label, name in names.items()})
    if first_label is None:
        first_label = _first_label_by_texts(names, texts)
    fits_both = min(used) > 0 and max(used) < len(names) and not _BACKGROUND.search(names[0])
    if first_label is None and may_count_from_1 and fits_both:
        refuse_ambiguity(
            f"{path} names {len(names)} classes, and the labels run from {min(used)} to "
            f"{max(used)}, so 1 could be '{names[0]}' or '{names[1]}'",
            f"Give the label of '{names[0]}': RecordFields.first_label = 1, or 0",
        )
    return _number_names(names, first_label, used)


def _number_names(
    names: Sequence[str], first_label: int | None, used_labels: Sequence[int]
) -> NameByLabel:
    """Gives labels to a list of names. They count from 0, unless the used ones show otherwise."""
    if first_label is None:
        first_label = 1 if min(used_labels) > 0 and max(used_labels) == len(names) else 0
    return _make_distinct(dict(enumerate(names, first_label)))


def _first_label_by_texts(names: Sequence[str], texts: _TextByLabel) -> int | None:
    """Returns the label of the first name, if the records' texts show that it is 0 or 1."""
    offsets = {
        int(label) - names.index(text)
        for label, text in texts.items()
        if text and names.count(text) == 1
    }
    return offsets.pop() if offsets in ({0}, {1}) else None


def _require_agreement(path: str, names: NameByLabel, texts: _TextByLabel) -> None:
    """Lets a record spell its class otherwise than the file does, but not as another class."""
    all_names = {name.casefold() for name in names.values()}
    for label, text in texts.items():
        if not text or label not in names:
            continue
        is_same_class = names[label].casefold().startswith(text.casefold())
        if not is_same_class and text.casefold() in all_names:
            refuse_ambiguity(
                f"{path} says that {label} is '{names[label]}', and the records say that it is "
                f"'{text}'",
                "Correct or remove that file, or set RecordFields.classes",
            )
    fix = f"Give the label of '{names[min(names)]}', as in RecordFields.first_label = {min(texts)}"
    refuse_shifted_ids(texts, names, path, fix)


def _explain_class_0(
    folder: str, path: str, names: NameByLabel, texts: _TextByLabel
) -> NameByLabel:
    """Decides what boxes of class 0 are, where the file counts from 1.

    Either they are a class of their own, or all of the records' labels are one lower.
    """
    used = [int(label) for label in texts]
    texts_confirm_file = any(text and names.get(label) == text for label, text in texts.items())
    uses_last_class = max(used) >= int(max(names))
    if texts_confirm_file or uses_last_class:
        say(f"{folder} has boxes of class 0, which its label map lacks. They are 'unlabelled'.")
        return {0: "unlabelled", **names}
    if {label + 1 for label in used} == names.keys():
        say(f"The records count their classes from 0, and {path} from 1. So 0 is '{names[1]}'.")
        return {int(label) - 1: name for label, name in names.items()}
    raise UserError(
        f"The records in {folder} have the classes {abridged(sorted(used), 8)}, and {path} "
        f"counts from 1. If 0 is '{names[min(names)]}', set RecordFields.first_label = 0. "
        "Otherwise add 0 to that file."
    )


def _make_distinct(names: NameByLabel) -> NameByLabel:
    """Adds its label to a repeated name: ImageNet has 'crane' the bird and 'crane' the machine."""
    first_label_of = {name: label for label, name in reversed(names.items())}
    return {
        label: name if first_label_of[name] == label else f"{name} ({label})"
        for label, name in names.items()
    }
