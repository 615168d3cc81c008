"""Finds the inputs that give an output away, and refuses those that the user did not choose.

An input that predicts an output almost perfectly is either a record of the answer or an honest,
strong predictor. A code or an exact copy of the output is the first. A measurement can be either,
and counts as a giveaway only if it has rivals: other inputs that also bear on the output, and
that a model would ignore for it. Otherwise it is simply what the output depends on.
"""

import json
import shlex
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from data_io.base.console import say
from data_io.base.errors import abridged
from data_io.hints import refuse_ambiguity
from data_io.sources import protocols, sizes, subsets
from data_io.sources.source import Source
from data_io.tabular import profile
from tasks.exhibits import Table

_Giveaways = Mapping[str, Sequence[str]]  # The names of inputs, by the name of an output.
_Columns = Mapping[str, Sequence[np.ndarray]]  # By field, a column for each of its elements.

_MAX_ROWS = 20_000
_MAX_BYTES = 16 << 20
_MAX_PAIRS = 200  # Of columns. It limits how many elements of a wide output are checked.
_MAX_ELEMENTS = 256  # A larger array is a signal or an image, whose elements are not columns.

_MAX_CODES = 10  # Numbers with more distinct values are measurements.
_MAX_FINER_CODES = 50  # Up to so many whole numbers may still be codes, in no order.
_MIN_ROWS_FOR_MEASUREMENTS = 160  # In fewer, an honest measurement can sort all classes rightly.
_MAX_MISTAKES_OF_THRESHOLDS = 0.01  # As a fraction of a constant guess's mistakes.
_R2_OF_EXACT_COPY = 0.99999
_R2_OF_NEAR_COPY = 0.998
_MIN_COARSER_CODES = 3  # Two are a flag, and rules often make a class of an honest flag.
_MIN_ROWS_PER_CLASS = 20  # For a coarser code.
_MIN_ROWS_PER_BAND = 4
_MAX_BINS = 6
_SIGNIFICANCE = 1e-4


def check(
    source: Source, inputs: Sequence[str], outputs: Iterable[str], *, are_named: bool
) -> dict[str, list[str]]:
    """Returns, for each output, the inputs that all but determine it and are to be trained on.

    Args:
        source: The training split.
        inputs: The names of the inputs.
        outputs: The names of the outputs.
        are_named: Whether the user listed the inputs, and so has chosen each of them.

    Raises:
        UserError: If an input that the user did not choose is a record of an output.
    """
    outputs = list(outputs)
    columns, groups = _sample_columns(source, [*inputs, *outputs])
    input_count = sum(len(columns[name]) for name in inputs)
    max_targets = 1 + _MAX_PAIRS // max(1, input_count)
    suspects: dict[str, list[str]] = {}
    giveaways: dict[str, list[str]] = {}
    for output in outputs:
        findings: list[tuple[str, bool]] = []
        for target in columns[output][:max_targets]:
            rows = _rows_to_compare(target, groups)
            compared = {name: [values[rows] for values in columns[name]] for name in inputs}
            for name in inputs:
                if source.schema.fields[name].family == "date":
                    compared[name] = [_telling_part_of_dates(compared[name][0], target[rows])]
            findings += _judge_inputs(compared, target[rows]).items()
        if findings:
            suspects[output] = sorted({name for name, _ in findings})
        if records := {name for name, is_record in findings if is_record}:
            giveaways[output] = sorted(records)

    if not are_named:
        _refuse(giveaways, inputs)
    for output, names in suspects.items():
        say(f"{_describe(output, names)}. {_caveat(are_named)}")
    return suspects


def exhibits(giveaways: _Giveaways, *, are_named: bool) -> list[Table]:
    """Returns the report's section on the inputs that `check` found, if there are any."""
    rows = [[_describe(output, names), _caveat(are_named)] for output, names in giveaways.items()]
    return [Table("Inputs that give an output away", ["finding", "meaning"], rows)] if rows else []


def binding_flag(macro: str, value: object) -> str:
    """Returns the flag that sets a gin macro to a list or a dict of names, quoted for a shell."""
    return "--gin_bindings=" + shlex.quote(f"{macro}={json.dumps(value, ensure_ascii=False)}")


def _describe(output: str, names: Sequence[str]) -> str:
    return f"'{output}' is all but given away by {abridged(map(repr, names))}"


def _caveat(are_named: bool) -> str:
    caveat = "The scores hold only if that is known when you predict."
    return f"That is your choice, since you named it in INPUTS. {caveat}" if are_named else caveat


def _refuse(giveaways: _Giveaways, inputs: Sequence[str]) -> None:
    leaking = {name for names in giveaways.values() for name in names}
    others = [name for name in inputs if name not in leaking]
    if not leaking or not others:  # Without another input, there is no choice to make.
        return
    refuse_ambiguity(
        "; ".join(_describe(output, names) for output, names in giveaways.items()),
        "A model would score well by that alone, and fail wherever it is not yet known. To train "
        f"without it, add {binding_flag('INPUTS', others)} to the command. If it is known when you "
        f"predict, add {binding_flag('INPUTS', list(inputs))} instead",
    )


def _sample_columns(source: Source, names: Sequence[str]) -> tuple[_Columns, np.ndarray | None]:
    """Returns a sample of the fields, and the groups of its rows if the data has groups."""
    comparable = [
        name
        for name, field in source.schema.select(names).fields.items()
        if field.family != "image" and field.spec.shape.num_elements() <= _MAX_ELEMENTS
    ]
    columns: dict[str, list[np.ndarray]] = {name: [] for name in names}
    if not comparable:
        return columns, None
    source = source.select(comparable)
    source = subsets.sample(source, min(_MAX_ROWS, sizes.examples_in(source, _MAX_BYTES)))
    for name, values in profile.sample_rows(source).items():
        by_element = values.reshape(len(values), -1).T
        columns[name] = list(by_element if values.dtype == object else by_element.astype(float))
    return columns, protocols.group_numbers(source)


def _rows_to_compare(target: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Returns the rows that have a target, or one for each group if a group shares its target."""
    rows = np.flatnonzero(~profile.missing_rows(target))
    if groups is None:
        return rows
    _, first_rows, group_of_row = np.unique(groups[rows], return_index=True, return_inverse=True)
    is_shared = np.array_equal(target[rows], target[rows[first_rows]][group_of_row])
    return np.sort(rows[first_rows]) if is_shared else rows


def _telling_part_of_dates(dates: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Returns only whether each date is missing, unless the classes came one after another.

    A state that lasts, such as an occupied room, is told by the exact time and is no giveaway.
    """
    in_time_order = target[np.argsort(dates)]
    change_count = np.count_nonzero(in_time_order[1:] != in_time_order[:-1])
    return dates if change_count < len(np.unique(target)) else np.isnan(dates).astype(float)


def _telling_rows(values: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """Returns the rows in which an input determines the target, if those are most of them."""
    if profile.determines(values, target) or _is_coarser_code(values, target):
        return np.arange(len(values))
    rows = np.flatnonzero(~profile.missing_rows(values))
    if len(values) / 2 < len(rows) < len(values) and profile.determines(values[rows], target[rows]):
        return rows
    return None


def _judge_inputs(inputs: _Columns, target: np.ndarray) -> dict[str, bool]:
    """Returns the inputs that determine one column of targets, and whether each is its record."""
    suspects = [
        (name, values[rows], target[rows])
        for name, columns in inputs.items()
        for values in columns
        if (rows := _telling_rows(values, target)) is not None
    ]
    if not suspects:
        return {}
    findings = {name: False for name, _, _ in suspects}
    others = [values for name in inputs.keys() - findings for values in inputs[name]]
    has_rivals = any(
        _chance_of_independence(values, target) < _SIGNIFICANCE / len(others) for values in others
    )
    is_record = _copies_quantity if profile.is_quantity(target) else _encodes_classes
    for name, values, known_target in suspects:
        findings[name] |= bool(is_record(values, known_target, has_rivals))
    return findings


def _is_coarser_code(values: np.ndarray, target: np.ndarray) -> bool:
    """Returns whether each class has one value of the input, as a species has one genus."""
    if profile.is_quantity(target) or profile.is_quantity(values):
        return False
    classes, first_rows, class_of_row = np.unique(target, return_index=True, return_inverse=True)
    codes = np.unique(values, return_inverse=True)[1]
    return (
        len(target) >= _MIN_ROWS_PER_CLASS * max(1, len(classes))
        and codes.max() + 1 >= _MIN_COARSER_CODES
        and np.array_equal(codes, codes[first_rows][class_of_row])
    )


def _encodes_classes(values: np.ndarray, target: np.ndarray, has_rivals: bool) -> bool:
    """Returns whether an input that determines the classes is a record of them."""
    if values.dtype == object or _is_coarser_code(values, target):
        return True
    distinct, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(distinct) <= _MAX_CODES:
        return True
    # An amount such as a refund tells the class by being missing, or by being zero.
    state = np.where(np.isnan(values), np.nan, codes == counts.argmax())
    if profile.determines(state, target):
        return True
    if not has_rivals or len(target) < _MIN_ROWS_FOR_MEASUREMENTS:
        return False
    is_finer_code = len(distinct) <= _MAX_FINER_CODES and not np.any(distinct % 1 > 0)
    if is_finer_code:
        return True

    # The classes were cut from this measurement if they lie side by side along it.
    _, classes, class_sizes = np.unique(target, return_inverse=True, return_counts=True)
    tie_breaks = np.random.RandomState(0).permutation(len(values))
    changes = np.count_nonzero(np.diff(classes[np.lexsort((tie_breaks, codes))]))
    mistakes = (changes - len(class_sizes)) / 2  # A row out of place makes two changes.
    return mistakes <= _MAX_MISTAKES_OF_THRESHOLDS * (len(target) - class_sizes.max())


def _copies_quantity(values: np.ndarray, target: np.ndarray, has_rivals: bool) -> bool:
    """Returns whether an input that determines a quantity is a copy of it, on any scale."""
    is_known = ~profile.missing_rows(values)
    values = values[is_known]
    target = target[is_known]
    if not profile.is_quantity(values):
        return has_rivals and _are_bands(values, target)
    if _r2_of_changes(values, target) >= _R2_OF_EXACT_COPY:
        return True
    if not has_rivals:
        return False
    ranks = (np.searchsorted(np.sort(column), column) for column in (values, target))
    best_r2 = max(_r2_of_changes(values, target), _r2_of_changes(*ranks))
    return best_r2 >= _R2_OF_NEAR_COPY or _are_bands(values, target)


@np.errstate(all="ignore")
def _r2_of_changes(first: np.ndarray, second: np.ndarray) -> float:
    """Correlates the changes from row to row, since two series that merely grow are no copies."""
    return float(np.nan_to_num(np.corrcoef(np.diff(first), np.diff(second))[0, 1] ** 2))


def _are_bands(values: np.ndarray, target: np.ndarray) -> bool:
    """Returns whether each value stands for a range of the target, as a rounded copy's does."""
    codes = np.unique(values, return_inverse=True)[1]
    band_count = codes.max(initial=0) + 1
    changes = np.count_nonzero(np.diff(codes[np.lexsort((codes, target))]))
    return changes < band_count <= len(target) / _MIN_ROWS_PER_BAND


def _chance_of_independence(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the p-value of a chi-squared test that two columns are independent."""
    import scipy.stats  # Slow to import, and few tables need it.

    counts = scipy.stats.contingency.crosstab(_few_bins(first), _few_bins(second)).count
    return float(scipy.stats.chi2_contingency(counts).pvalue)


def _few_bins(values: np.ndarray) -> np.ndarray:
    """Bins numbers by their quantiles, and pools all categories but the commonest."""
    if profile.is_quantity(values):
        return np.searchsorted(np.sort(values), values) * _MAX_BINS // len(values)
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.minimum(np.argsort(np.argsort(-counts))[codes], _MAX_BINS)
