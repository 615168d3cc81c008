"""What `Arrays` decides for a table as a whole, and says that it has."""

import collections
import json
import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from data_io.base.console import say
from data_io.base.errors import UserError, abridged, suggest
from data_io.schema import Schema
from data_io.sources.source import Source
from data_io.tabular import profile
from tasks.outputs import KINDS, Output
from tasks.tables import inputs, outputs

_EPOCHS, _FEWEST_EPOCHS = 100, 2
_STEPS, _STEPS_WITH_IMAGES = (500, 10_000), (300, 1000)
_EVALUATIONS = 20


def no_such_outputs(schema: Schema, names: Iterable[str]) -> UserError:
    name, usual = next(iter(names)), list(schema.fields)[-1]
    binding = shlex.quote(f"OUTPUTS={json.dumps([usual], ensure_ascii=False)}")
    return UserError(
        f"OUTPUTS names '{name}', and the table has no such column. {suggest(name, schema.fields)} "
        f"Name what is to be predicted, as in --gin_bindings={binding}."
    )


def fit(
    source: Source, names: Sequence[str], kinds: Mapping[str, type[Output] | None]
) -> dict[str, Any]:
    """`names` are the inputs. An output without a kind gets the one that suits its column."""
    if not names:
        raise UserError("The table has no columns but outputs and ids. Name some in INPUTS.")
    for name in kinds.keys() & {f"{x}_{end}" for x in kinds for end in ("score", "probabilities")}:
        raise UserError(
            f"Predictions use the name '{name}' for another output. Rename that column."
        )
    sample, fields, fitted = profile.sample_of(source), source.schema.fields, {}
    say(_about_inputs(source.schema, names))
    for name, kind in kinds.items():
        word = outputs.kind_of(fields[name], sample[name])
        own = outputs.class_for(kind or KINDS[word], fields[name])
        fitted[name] = {
            **own.fit_column(source, name, sample[name]),
            **({} if kind else {"kind": word}),
        }
        gaps = profile.gaps_in(sample[name]).mean()
        left = f" The {gaps:.2%} of rows that have none are left out for it." * bool(gaps)
        say(f"Output: {name}, {own(name, fields[name], fitted[name]).in_words()}.{left}")
    for pair in profile.giveaways(source.select([*names, *kinds]), sample, kinds).items():
        say(profile.warning(*pair))
    return {"inputs": inputs.fit(source, sample, names), "outputs": fitted}


def _about_inputs(schema: Schema, names: Sequence[str]) -> str:
    by_family = collections.defaultdict(list)
    for name in names:
        by_family[schema.fields[name].family].append(name)
    parts = (f"{abridged(own, 30)} ({family})" for family, own in sorted(by_family.items()))
    ids = [name for name in schema.ids if name not in schema.fields]
    return f"Inputs: {'; '.join(parts)}." + f" Left out as ids: {abridged(ids)}." * bool(ids)


def require_values(source: Source, names: Sequence[str]) -> None:
    """A score over no rows would be no score."""
    for name in names:
        chunks = (chunk[name] for _, chunk in source.select([name]).scan())
        if all(profile.gaps_in(values).all() for values in chunks):
            raise UserError(
                f"'{name}' has no value in the {len(source):,} rows to be scored, from "
                f"{source.where(0)} on. Give rows that have one, or raise --holdout."
            )


def usual_settings(train: Source, batch_size: int) -> dict[str, int]:
    """A small table is soon learnt by heart, so it is scored often, and the best step is kept."""
    an_epoch = len(train) / batch_size
    bounds = _STEPS_WITH_IMAGES if train.schema.has_image_columns else _STEPS
    steps = max(np.clip(_EPOCHS * an_epoch, *bounds), _FEWEST_EPOCHS * an_epoch)
    unit = 10 ** int(math.log10(steps / _EVALUATIONS)) // 2
    every = math.ceil(steps / _EVALUATIONS / unit) * unit
    return {"train_steps": every * _EVALUATIONS, "eval_every": every}
