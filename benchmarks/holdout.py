"""Measures what the search for groups, near-duplicates and drift adds to a first start."""

import os
import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from PIL import Image

import trainer
from benchmarks.harness import format_spread
from benchmarks.starts import seconds_to_first_step
from benchmarks.workspace import Workspace
from data_io.base.console import silenced
from data_io.images import image_files
from data_io.images.perceptual_hash import WORDS
from data_io.splitting import plan
from tasks.arrays import Arrays
from tasks.base import Task
from tasks.classification import ImageClassification
from trainer.jobs.setup.sources import open_sources

_ROWS_PER_CUSTOMER = 8
_PHOTOS_PER_PART = 4


def search_for_ties(workspace: Workspace) -> None:
    """Compares the search with the time to the first step. Each start has an empty cache."""
    print("\n## The search for ties, in seconds and as a share of a first start\n")
    folder = workspace.empty_path("ties")
    tables = [_write_customers(folder / f"{rows}.csv", rows) for rows in (10**4, 10**6, 4 * 10**6)]
    images = [_write_parts(folder / f"{count} photos", count) for count in (10_000, 40_000)]
    for data in (workspace.data / "tiles.csv", *images, *tables):
        is_table = data in tables
        recipe = "arrays.gin" if is_table else "classify_small.gin"
        bindings = ["OUTPUTS=['churn']"] if is_table else []
        searches = []
        shares = []
        for _ in range(workspace.rounds):
            shutil.rmtree(os.environ["LOCKSTEP_CACHE"], ignore_errors=True)
            start = seconds_to_first_step(recipe, data, workspace.empty_path("run"), *bindings)
            task = Arrays(outputs=["churn"]) if is_table else ImageClassification()
            with mock.patch.object(image_files, "hash_image", lambda _: np.zeros(WORDS, np.uint64)):
                without_search = _seconds_to_open(task, data, plan.RANDOM)
            searches.append(_seconds_to_open(task, data, plan.AUTO) - without_search)
            shares.append(searches[-1] / (start - searches[-1]))
        print(
            f"{data.name}: {format_spread(searches, '.2f')}, {format_spread(shares, '.1%')}",
            flush=True,
        )


def _seconds_to_open(task: Task, data: Path, holdout_by: str) -> float:
    shutil.rmtree(os.environ["LOCKSTEP_CACHE"])
    settings = trainer.Settings(data=trainer.DataOptions(holdout_by=holdout_by))
    started = time.perf_counter()
    with silenced():
        open_sources(task, data, None, settings)
    return time.perf_counter() - started


def _write_customers(path: Path, rows: int) -> Path:
    rng = np.random.default_rng(0)
    count = rows // _ROWS_PER_CUSTOMER
    table = pd.DataFrame({"customer": [f"c{number}" for number in range(count)]})
    table["age"] = rng.integers(18, 80, count)
    table["churn"] = rng.choice(["yes", "no"], count)
    table = table.loc[rng.permutation(table.index.repeat(_ROWS_PER_CUSTOMER))]
    table["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 366, rows), "D")
    for number in range(8):
        table[f"x{number}"] = rng.normal(size=rows).round(3)
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, index=False)
    return path


def _write_parts(folder: Path, count: int) -> Path:
    """Writes JPEGs of 224 x 224 pixels, with several exposures of each part."""
    rng = np.random.default_rng(0)
    grain = rng.normal(0, 6, (224, 224, 3))
    for part in range(count // _PHOTOS_PER_PART):
        blotches = Image.fromarray(rng.integers(30, 200, (24, 24, 3), np.uint8))
        pixels = np.asarray(blotches.resize((224, 224))) + grain
        (folder / f"class{part % 10}").mkdir(parents=True, exist_ok=True)
        for shot in range(_PHOTOS_PER_PART):
            photo = Image.fromarray((pixels * (0.8 + 0.1 * shot)).clip(0, 255).astype(np.uint8))
            photo.save(folder / f"class{part % 10}" / f"{part}_{shot}.jpg")
    return folder
