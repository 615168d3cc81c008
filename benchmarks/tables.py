"""Measures tables: accuracy beside boosted trees, input beside tf.data's CSV reader, and memory."""

import itertools
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import tensorflow as tf
from sklearn import ensemble

import trainer
from benchmarks.footprint import measure_command
from benchmarks.harness import (
    compare,
    format_spread,
    lockstep_input,
    lockstep_over_others,
    measure_batches,
)
from benchmarks.workspace import Workspace
from data_io.dataset import DataOptions, open_splits
from tasks.arrays import Arrays
from trainer.store.metrics import read_lines

_TARGET_COLUMNS = {"diamonds": "price", "penguins": "species"}
_ROWS_PER_GROUP = 1_000_000


def table_scores(workspace: Workspace) -> None:
    """Compares `arrays.gin` with boosted trees. Each round tests on another random fifth."""
    print("\n## The default recipe against HistGradientBoosting\n")
    train_path = workspace.folder / "train.csv"
    for name, target in _TARGET_COLUMNS.items():
        frame = pd.read_csv(workspace.data / "tables" / f"{name}.csv")
        metric = "r2" if pd.api.types.is_numeric_dtype(frame[target]) else "accuracy"
        our_scores = []
        tree_scores = []
        seconds = []
        for seed in range(workspace.rounds):
            test = frame.sample(frac=0.2, random_state=seed)
            train = frame.drop(test.index)
            train.to_csv(train_path, index=False)
            run = workspace.empty_path("run")
            seconds.append(measure_command(*_train_arguments(train_path, run, target)).seconds)
            metrics = trainer.evaluate(Arrays(outputs=[target]), run, test)
            our_scores.append(metrics[f"{target}/{metric}"])
            tree_scores.append(_score_boosted_trees(train, test, target))
        leads = np.subtract(our_scores, tree_scores)
        print(
            f"{name}: {format_spread(our_scores, '.4f')} in {format_spread(seconds, '.0f')} s; "
            f"boosted trees {format_spread(tree_scores, '.4f')}; "
            f"ahead by {format_spread(leads, '.4f')}",
            flush=True,
        )


def table_input(workspace: Workspace) -> None:
    """Compares Lockstep's finished batches with those that `make_csv_dataset` only parses."""
    batch_size = 256
    path = str(workspace.folder / "diamonds.csv")
    diamonds = pd.read_csv(workspace.data / "tables" / "diamonds.csv")
    pd.concat([diamonds] * 20).to_csv(path, index=False)
    started = time.perf_counter()
    ours = lockstep_input("arrays.gin", path, "OUTPUTS = ['price']")
    print(f"Converting and fitting, once: {time.perf_counter() - started:.1f} s")

    read = partial(tf.data.experimental.make_csv_dataset, batch_size=batch_size, label_name="price")
    peers = {
        "make_csv_dataset": read(path),
        "with two readers, in any order": read([path] * 2, num_parallel_reads=2, sloppy=True),
        "without shuffling": read(path, shuffle=False),
    }
    contenders = {"Lockstep": partial(measure_batches, ours, 8000, batch_size, skip=100)}
    for name, dataset in peers.items():
        contenders[name] = partial(measure_batches, dataset, 1000, batch_size, skip=100)
    ratios = lockstep_over_others(contenders)
    compare("Diamonds, 20 times over", contenders, ratios, workspace.rounds)


def table_conversion(workspace: Workspace) -> None:
    """Compares converting a million rows of CSV with `pyarrow.csv.read_csv` at its defaults."""
    print("\n## Converting a million rows of CSV, in units of pyarrow's time to read them\n")
    for name, frame in _tables_to_convert(workspace).items():
        path = workspace.folder / "converted" / "table.csv"
        path.parent.mkdir(exist_ok=True)
        frame.to_csv(path, index=False)
        ours = []
        theirs = []
        for _ in range(workspace.rounds):
            os.environ["LOCKSTEP_CACHE"] = str(workspace.empty_path("table-cache"))
            theirs.append(_wall_and_cpu_seconds(partial(pyarrow.csv.read_csv, path)))
            ours.append(_wall_and_cpu_seconds(partial(open_splits, path, DataOptions())))
        wall_ratios, cpu_ratios = np.divide(ours, theirs).T
        print(
            f"{name}: wall time {format_spread(wall_ratios, '.1f')}, CPU time "
            f"{format_spread(cpu_ratios, '.1f')}; {np.median(ours, axis=0)[0]:.2f} s",
            flush=True,
        )


def large_table(workspace: Workspace) -> None:
    """Checks that memory does not grow with the rows, and that two workers equal one."""
    print("\n## Parquet on two workers\n")
    # The two workers go first, so that they find the cache empty and convert the table.
    launchers = {"two workers": ["launch", "--workers=2", "--"], "one worker": []}
    for row_groups in (5, 50):
        path = workspace.folder / f"{row_groups}.parquet"
        if not path.exists():
            _write_parquet(path, row_groups)
        size = f"{path.stat().st_size / 1e9:.2f} GB, {row_groups * _ROWS_PER_GROUP:,} rows"
        losses = []
        for name, launcher in launchers.items():
            run = workspace.empty_path("run")
            arguments = _train_arguments(path, run, "y")
            usage = measure_command(*launcher, *arguments, "--gin_bindings=TRAIN_STEPS=1000")
            losses.append([line["loss"] for line in read_lines(str(run))])
            print(f"{size}, {name}: {usage}", flush=True)
        print(f"  Their losses differ by at most {np.abs(np.divide(*losses) - 1).max():.1e}")


def _wall_and_cpu_seconds(function: Callable[[], object]) -> tuple[float, float]:
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    function()
    return time.perf_counter() - wall_start, time.process_time() - cpu_start


def _tables_to_convert(workspace: Workspace) -> dict[str, pd.DataFrame]:
    rng = np.random.default_rng(0)
    size = _ROWS_PER_GROUP
    diamonds = pd.read_csv(workspace.data / "tables" / "diamonds.csv")
    times = pd.to_datetime(rng.integers(1_500_000_000, 1_700_000_000, size), unit="s")
    orders = {
        "id": np.arange(size),
        "order": [f"{number:016x}" for number in rng.integers(1 << 62, size=size)],
        "placed": times,
        "due": times.date,
        "weight": np.where(rng.random(size) < 0.1, np.nan, rng.normal(size=size)),
        "price": rng.gamma(2, 30, size).round(2),
        "items": rng.integers(9, size=size),
        "town": rng.choice(["Köln", "Ulm", "Bonn", ""], size),
        "paid": rng.random(size) < 0.3,
    }
    categories = {
        f"one of {count}": np.char.add("name ", rng.integers(count, size=size).astype(str))
        for count in (2, 3, 5, 10, 30, 100, 1000, 20_000)
    }
    return {
        "Diamonds": diamonds.sample(size, replace=True, random_state=0),
        "Ten numbers": pd.DataFrame(rng.normal(size=(size, 10)).round(4)).add_prefix("x"),
        "Eight categories": pd.DataFrame(categories),
        "Orders, with ids, dates and missing values": pd.DataFrame(orders),
    }


def _score_boosted_trees(train: pd.DataFrame, test: pd.DataFrame, target: str) -> float:
    """Returns R² for a numeric target, and otherwise accuracy."""
    inputs = pd.concat([train, test]).drop(columns=target)
    inputs = inputs.astype(dict.fromkeys(inputs.select_dtypes(exclude="number"), "category"))
    if pd.api.types.is_numeric_dtype(train[target]):
        model = ensemble.HistGradientBoostingRegressor(random_state=0)
    else:
        model = ensemble.HistGradientBoostingClassifier(random_state=0)
    model.fit(inputs[: len(train)], train[target])
    return model.score(inputs[len(train) :], test[target])


def _write_parquet(path: Path, row_groups: int) -> None:
    rng = np.random.default_rng(0)
    tables = (_random_row_group(rng, index * _ROWS_PER_GROUP) for index in range(row_groups))
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _random_row_group(rng: np.random.Generator, first_id: int) -> pa.Table:
    """Returns rows of 100 bytes: an id, 21 numbers, two categories and a target."""
    size = _ROWS_PER_GROUP
    numbers = rng.normal(size=(21, size)).astype(np.float32)
    shop = rng.integers(500, size=size)
    columns = {f"x{index}": values for index, values in enumerate(numbers)}
    columns["x0"] = pa.array(numbers[0], mask=shop % 20 == 0)  # It has missing values.
    columns["shop"] = pa.array([f"shop {index}" for index in range(500)]).take(shop)
    columns["size"] = pa.array(["S", "M", "L"]).take(rng.integers(3, size=size))
    target = numbers[0] * numbers[1] + shop % 7 + rng.normal(size=size)
    return pa.table({"id": first_id + np.arange(size), **columns, "y": target})


def _train_arguments(data: Path, run: Path, target: str) -> list[str]:
    flags = [f"--data={data}", f"--model_dir={run}", f"--gin_bindings=OUTPUTS=[{target!r}]"]
    return ["train", "--gin_file=arrays.gin", *flags]
