"""Tables: accuracy against boosted trees, input against tf.data's CSV reader, and memory."""

import itertools
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import tensorflow as tf
from sklearn import ensemble

import trainer
from benchmarks.footprint import watch
from benchmarks.harness import compare, drain, lockstep_input, spread
from benchmarks.workspace import Workspace
from tasks.arrays import Arrays
from trainer.reporting.log import read_lines

_TARGETS = {"diamonds": "price", "penguins": "species"}
_ROWS_A_GROUP = 1_000_000


def table_scores(space: Workspace) -> None:
    """Each round has another random fifth as its test split, which chooses nothing."""
    print("\n## The default recipe against HistGradientBoosting\n")
    for name, target in _TARGETS.items():
        frame, found = pd.read_csv(space.data / "tables" / f"{name}.csv"), []
        is_amount = pd.api.types.is_numeric_dtype(frame[target])
        for seed in range(space.rounds):
            test = frame.sample(frac=0.2, random_state=seed)
            (train := frame.drop(test.index)).to_csv(space.folder / "train.csv", index=False)
            run = space.fresh("run")
            seconds = watch(*_training(space.folder / "train.csv", run, target)).seconds
            figures = trainer.evaluate(Arrays(outputs=[target]), run, test)
            ours = figures[f"{target}/r2" if is_amount else f"{target}/accuracy"]
            found.append((ours, _boosted_score(train, test, target, is_amount), seconds))
        ours, theirs, seconds = zip(*found, strict=True)
        print(
            f"{name}: {spread(ours, '.4f')} in {spread(seconds, '.0f')} s; boosted trees "
            f"{spread(theirs, '.4f')}; ahead by {spread(np.subtract(ours, theirs), '.4f')}",
            flush=True,
        )


def _boosted_score(train: pd.DataFrame, test: pd.DataFrame, target: str, is_amount: bool) -> float:
    inputs = pd.concat([train, test]).drop(columns=target)
    inputs = inputs.astype(dict.fromkeys(inputs.select_dtypes(exclude="number"), "category"))
    kinds = ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor
    model = kinds[is_amount](random_state=0).fit(inputs[: len(train)], train[target])
    return model.score(inputs[len(train) :], test[target])


def table_input(space: Workspace) -> None:
    """Lockstep's batches are ready for the model. The peer's are only parsed."""
    path, batch = space.folder / "diamonds.csv", 256
    pd.concat([pd.read_csv(space.data / "tables" / "diamonds.csv")] * 20).to_csv(path, index=False)
    started = time.perf_counter()
    ours = lockstep_input("arrays.gin", str(path), "OUTPUTS = ['price']")
    print(f"Converting and fitting, once: {time.perf_counter() - started:.1f} s")
    read = partial(tf.data.experimental.make_csv_dataset, batch_size=batch, label_name="price")
    peers = {
        "make_csv_dataset": read(str(path)),
        "with two readers, in any order": read([str(path)] * 2, num_parallel_reads=2, sloppy=True),
        "without shuffling": read(str(path), shuffle=False),
    }
    contenders = {"Lockstep": partial(drain, ours, 8000, batch, skip=100)}
    contenders |= {name: partial(drain, x, 1000, batch, skip=100) for name, x in peers.items()}
    compare("Diamonds, 20 times over", contenders, [("Lockstep", x) for x in peers], space.rounds)


def large_table(space: Workspace) -> None:
    print("\n## Parquet on two workers\n")
    for groups in (5, 50):
        _write_parquet(path := space.folder / f"{groups}.parquet", groups)
        losses = []
        for launch in (["launch", "--workers=2", "--"], []):  # So the workers do the converting.
            run = space.fresh("run")
            usage = watch(*launch, *_training(path, run, "y"), "--gin_bindings=TRAIN_STEPS=1000")
            losses.append([line["loss"] for line in read_lines(str(run))])
            size = f"{path.stat().st_size / 1e9:.2f} GB, {groups * _ROWS_A_GROUP:,} rows"
            print(f"{size}, {'two workers' if launch else 'one worker'}: {usage}", flush=True)
        print(f"  Their losses differ by at most {np.abs(np.divide(*losses) - 1).max():.1e}")


def _write_parquet(path: Path, groups: int) -> None:
    """An id, 21 measurements, one with gaps, two categories and a target: 100 bytes a row."""
    if path.exists():
        return
    random, size = np.random.default_rng(0), _ROWS_A_GROUP

    def group(nth: int) -> pa.Table:
        numbers, shop = random.normal(size=(21, size)).astype("f4"), random.integers(500, size=size)
        columns = {f"x{n}": values for n, values in enumerate(numbers)}
        columns["x0"] = pa.array(numbers[0], mask=shop % 20 == 0)
        columns["shop"] = pa.array([f"shop {n}" for n in range(500)]).take(shop)
        columns["size"] = pa.array(["S", "M", "L"]).take(random.integers(3, size=size))
        target = numbers[0] * numbers[1] + shop % 7 + random.normal(size=size)
        return pa.table({"id": nth * size + np.arange(size), **columns, "y": target})

    first = group(0)
    with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
        for table in itertools.chain([first], map(group, range(1, groups))):
            writer.write_table(table)


def _training(data: Path, run: Path, target: str) -> list[str]:
    flags = [f"--data={data}", f"--model_dir={run}", f"--gin_bindings=OUTPUTS=[{target!r}]"]
    return ["train", "--gin_file=arrays.gin", *flags]
