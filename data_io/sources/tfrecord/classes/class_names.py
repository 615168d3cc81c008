"""What the labels of other people's records are called. Records and files may each say."""

from collections.abc import Mapping, Sequence

from data_io.base.console import say
from data_io.base.errors import UserError, abridged
from data_io.base.limits import MAX_CLASSES
from data_io.schema import BOX_LABEL, LABEL, Field
from data_io.sources.tfrecord.classes.class_files import Declared
from data_io.sources.tfrecord.index import Index

Names = dict[int | str, str]  # By stored label, in class order.
Texts = Mapping[int | str, str | None]  # What the records call each label, if they agree.


def from_records(folder: str, indexes: Sequence[Index], is_strict: bool) -> Texts:
    texts: dict[int | str, str | None] = {}
    disputes = [dispute for index in indexes for dispute in index.disputes]
    for index in indexes:
        for label, text in zip(index.stored_labels, index.label_texts, strict=True):
            if (first := texts.get(label, text)) and text and first != text:
                disputes.append((label, first, text))
            texts[label] = text if first == text else None
    for label, first, second in disputes if is_strict else ():
        if first.casefold() != second.casefold():
            raise UserError(
                f"The records in {folder} call the label {label} both '{first}' and '{second}'. To "
                "go by the names, set RecordFields.label to their key, which ends in class/text. "
                "To go by the numbers, name those with RecordFields.classes."
            )
    return texts


def of_strings(folder: str, texts: Texts, given: Sequence[str | int] | None) -> Names:
    if len(texts) > MAX_CLASSES:
        raise UserError(f"{folder} has over {MAX_CLASSES:,} classes. Map another label field.")
    for label in (x for x in map(str, texts) if not x.strip() or min(x.replace("\t", "")) < " "):
        raise UserError(
            f"The records in {folder} have the label {label[:20]!r}, which is no name. If labels "
            "are raw or one-hot bytes, write them as whole numbers."
        )
    return {label: str(label) for label in given or sorted(map(str, texts))}


def of_numbers(
    folder: str,
    fields: Mapping[str, Field],
    texts: Texts,
    first: int | None,
    file: tuple[str, Declared],
    cross_checks: bool,
) -> Names:
    """It may lack labels that the records use."""
    numbers, (path, declared) = [int(label) for label in texts], file
    if isinstance(declared, list) and declared:
        declared = numbered(
            declared,
            first if first is not None or not cross_checks else _offset(declared, texts),
            numbers,
        )
    elif isinstance(declared, dict) and declared and first is not None and cross_checks:
        declared = {
            int(label) - int(min(declared)) + first: name for label, name in declared.items()
        }
    names = _distinct(dict(declared)) if isinstance(declared, dict) else {}
    if names and (BOX_LABEL not in fields or 0 in names or 0 not in texts):
        if cross_checks:
            _require_agreement(path, names, texts)
        return names
    if names and not texts[0]:  # With a text, the records count from 0 and name themselves.
        return _with_a_zero(folder, path, names, texts, cross_checks)
    if first is None:
        # ImageNet and the Object Detection API keep 0 for the background. Others count from 0.
        from_one = (fields.get(LABEL) or fields[BOX_LABEL]).key.startswith("image/")
        first = 1 if from_one and min(numbers) > 0 else 0
    labels = sorted(numbers) if BOX_LABEL in fields else range(first, max(numbers) + 1)
    return _distinct({label: texts.get(label) or str(label) for label in labels})


def numbered(names: Sequence[str], first: int | None, used: Sequence[int]) -> Names:
    if first is None:
        first = 1 if min(used) > 0 and max(used) == len(names) else 0
    return _distinct(dict(enumerate(names, first)))


def _offset(names: Sequence[str], texts: Texts) -> int | None:
    """The label of the first name, where the records' own names show it."""
    offsets = {
        int(label) - names.index(x) for label, x in texts.items() if x and names.count(x) == 1
    }
    return offsets.pop() if offsets in ({0}, {1}) else None


def _require_agreement(path: str, names: Names, texts: Texts) -> None:
    """A record may spell a class otherwise than the file does, but not as another class."""
    labels = {name.casefold(): label for label, name in names.items()}
    for label, text in texts.items():
        if (
            text
            and label in names
            and not names[label].casefold().startswith(text.casefold())
            and text.casefold() in labels
        ):
            raise UserError(
                f"{path} says that {label} is '{names[label]}', and the records say that it is "
                f"'{text}'. Correct or remove that file, or set RecordFields.classes."
            )


def _with_a_zero(folder: str, path: str, names: Names, texts: Texts, cross_checks: bool) -> Names:
    """For boxes of class 0, which a label map that counts from 1 lacks."""
    used = [int(label) for label in texts]
    is_confirmed = any(text and names.get(label) == text for label, text in texts.items())
    if not cross_checks or is_confirmed or max(used) >= int(max(names)):
        say(f"{folder} has boxes of class 0, which its label map lacks. They are 'unlabelled'.")
        return {0: "unlabelled", **names}
    if {label + 1 for label in used} == names.keys():
        say(f"The records count their classes from 0, and {path} from 1. So 0 is '{names[1]}'.")
        return {int(label) - 1: name for label, name in names.items()}
    raise UserError(
        f"The records in {folder} have the classes {abridged(sorted(used), 8)}, and {path} counts "
        f"from 1. If 0 is '{names[min(names)]}', set RecordFields.first_label = 0. Otherwise add 0 "
        "to that file."
    )


def _distinct(names: Names) -> Names:
    """Two classes may share a name: ImageNet has 'crane' the bird and 'crane' the machine."""
    first_use = {name: label for label, name in reversed(names.items())}
    return {k: name if first_use[name] == k else f"{name} ({k})" for k, name in names.items()}
