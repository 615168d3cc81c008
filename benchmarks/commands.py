"""Measures the commands other than `train`, each beside the script that would replace it.

Every turn begins with an empty cache.
"""

import functools
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import psutil
import tensorflow as tf
from PIL import Image

from benchmarks import peers, scripts
from benchmarks.harness import binding_flags, compare, format_spread, lockstep_over_others
from benchmarks.turns import function_contender
from benchmarks.workspace import Workspace, lockstep
from trainer import DataOptions
from trainer.cluster import strategy
from trainer.jobs.predict.prediction_job import PredictionJob
from trainer.jobs.predict.predictor import Predictor


def predict_table(workspace: Workspace) -> None:
    """Compares `predict` with pandas around the same export. Both have loaded it already."""
    export = _export(workspace, "arrays.gin", workspace.diamonds(4000), "OUTPUTS = ['price']")
    model = tf.saved_model.load(export)
    predictor = Predictor(export)

    def with_pandas(path: Path) -> None:
        table = pd.read_csv(path)
        specs = predictor.specs.items()
        outputs = model.predict(
            {name: tf.constant(table[name].to_numpy(), x.dtype) for name, x in specs}
        )
        pd.DataFrame(outputs).to_csv(workspace.folder / "peer.csv", index_label="id")

    for rows in (40_000, 400_000):
        path = workspace.diamonds(rows)
        contenders = {
            "Lockstep": function_contender(functools.partial(_predict, predictor, path), rows),
            "pandas": function_contender(functools.partial(with_pandas, path), rows),
        }
        compare(f"{rows:,} rows", contenders, lockstep_over_others(contenders), workspace.rounds)


def predict_photos(workspace: Workspace) -> None:
    """Compares `predict` with tuned tf.data around the same model, and with that model alone."""
    export = _export(workspace, "classify_small.gin", workspace.loose_photos(), "IMAGE_SIZE = 96")
    model = tf.saved_model.load(export)
    predictor = Predictor(export)
    prepare = peers.tuned_crop(96, is_random=False, flips=False)

    def with_tf_data(folder: Path) -> None:
        paths = sorted(map(str, folder.rglob("*.jpg")))
        names = tf.data.Dataset.from_tensor_slices(paths)
        images = names.map(lambda name: prepare(tf.io.read_file(name)), peers.CORES)
        outputs = [model.predict_from_features([batch]) for batch in images.batch(64).prefetch(2)]
        columns = {name: tf.concat([x[name] for x in outputs], 0) for name in ("label", "score")}
        pd.DataFrame(columns, paths).to_csv(workspace.folder / "peer.csv", index_label="id")

    def model_alone(count: int) -> None:
        batch = tf.zeros([50, 96, 96, 3], tf.uint8)
        for _ in range(count // len(batch)):
            model.predict_from_features([batch])

    for copies in (1, 10):
        folder = workspace.loose_photos(copies)
        count = len(list(folder.rglob("*.jpg")))
        contenders = {
            "Lockstep": function_contender(functools.partial(_predict, predictor, folder), count),
            "tuned tf.data": function_contender(functools.partial(with_tf_data, folder), count),
            "the model alone": function_contender(functools.partial(model_alone, count), count),
        }
        compare(f"{count:,} photos", contenders, lockstep_over_others(contenders), workspace.rounds)


def commands(workspace: Workspace) -> None:
    """Compares each command with a script, for each kind of task, on two sizes of input.

    Both are called from Python, with their imports done. On the smaller input they also run as
    whole processes, where starting up matters most.
    """
    kinds: dict[str, tuple[Callable[[int], Path], list[str]]] = {
        "classify_small.gin": (workspace.loose_photos, []),
        "detect.gin": (functools.partial(_boxes, workspace), []),
        "segment.gin": (
            functools.partial(_masks, workspace),
            ["PRETRAINED = None", "Segmentation.backbone = @small_net"],
        ),
        "arrays.gin": (lambda copies: workspace.diamonds(20_000 * copies), ["OUTPUTS = ['price']"]),
    }
    print("\n## Lockstep's seconds and megabytes gained, and its speed relative to the script\n")
    for recipe, (make_data, bindings) in kinds.items():
        export = _export(workspace, recipe, make_data(1), *bindings)
        for name in scripts.SCRIPTS:
            cases = [("small, as a process", 1, True), ("small", 1, False), ("large", 10, False)]
            for title, copies, as_process in cases[: 2 if name == "export" else None]:
                figures = _compare_with_script(
                    workspace, name, make_data(copies), export, as_process
                )
                print(f"{recipe:<20}{name:<10}{title:<21}{figures}", flush=True)


def _compare_with_script(
    workspace: Workspace, name: str, data: Path, export: str, as_process: bool
) -> str:
    output = workspace.folder / "output"
    run = f"--model_dir={os.path.dirname(export)}/run"
    flags = {
        "inspect": [f"--data={data}"],
        "pack": [f"--input={data}", f"--output={output}", "--holdout=0"],
        "evaluate": [run, f"--data={data}"],
        "predict": [f"--model={export}", f"--input={data}", f"--output={output}/a.csv"],
        "export": [run, f"--output={output}/model"],
    }[name]
    ours: Callable[[], object] = functools.partial(lockstep, name, *flags)
    theirs: Callable[[], object] = functools.partial(scripts.SCRIPTS[name], data, export, output)
    if as_process:
        ours = functools.partial(_run_module, "trainer", name, *flags)
        theirs = functools.partial(_run_module, "benchmarks.scripts", name, data, export, output)

    seconds, megabytes, speedups = [], [], []
    for _ in range(workspace.rounds):
        _empty_cache()
        workspace.empty_path("output").mkdir()
        our_seconds, our_megabytes = measure_call(ours)
        workspace.empty_path("output").mkdir()
        speedups.append(measure_call(theirs)[0] / our_seconds)
        seconds.append(our_seconds)
        megabytes.append(our_megabytes)
    spread = format_spread(speedups, ".2f")
    return f"{statistics.median(seconds):7.2f} s {max(megabytes):6.0f} MB   {spread}"


def _run_module(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, stdout=sys.stderr)


def measure_call(work: Callable[[], object]) -> tuple[float, float]:
    """Returns the seconds that `work` takes, and the megabytes that this process gains."""
    memory = psutil.Process().memory_info
    peak = before = memory().rss
    started = time.perf_counter()
    is_done = threading.Event()

    def watch_memory() -> None:
        nonlocal peak
        while not is_done.wait(0.05):
            peak = max(peak, memory().rss)

    threading.Thread(target=watch_memory).start()
    try:
        work()
    finally:
        is_done.set()
    return time.perf_counter() - started, (peak - before) / 1e6


def _boxes(workspace: Workspace, copies: int) -> Path:
    """Returns photos with a box each, as YOLO labels."""
    folder = workspace.folder / f"boxes{copies}"
    for path in _linked_photos(workspace, folder, 40 * copies):
        (folder / "labels").mkdir(exist_ok=True)
        (folder / "labels" / f"{path.stem}.txt").write_text("0 0.5 0.5 0.3 0.4\n")
    return folder


def _masks(workspace: Workspace, copies: int) -> Path:
    """Returns photos with a mask each, which marks a square."""
    folder = workspace.folder / f"masks{copies}"
    for path in _linked_photos(workspace, folder, 3 * copies):
        (folder / "masks").mkdir(exist_ok=True)
        mask = Image.new("L", Image.open(path).size)
        mask.paste(1, (10, 10, 50, 50))
        mask.save(folder / "masks" / f"{path.stem}.png")
    return folder


def _linked_photos(workspace: Workspace, folder: Path, count: int) -> list[Path]:
    """Links so many photos into `images`, and returns them. None if that is done."""
    if folder.exists():
        return []
    (folder / "images").mkdir(parents=True)
    photos = (sorted((workspace.data / "photos").iterdir()) * 2)[:count]
    for index, photo in enumerate(photos):
        (folder / "images" / f"{index}.jpg").symlink_to(photo.resolve())
    return list((folder / "images").iterdir())


def _export(workspace: Workspace, recipe: str, data: Path | str, *bindings: str) -> str:
    """Trains for two steps, since the weights do not change the speed."""
    folder = workspace.empty_path("model")
    flags = binding_flags(["TRAIN_STEPS = 2", *bindings])
    lockstep(
        "train",
        f"--gin_file={recipe}",
        f"--data={data}",
        f"--model_dir={folder}/run",
        "--holdout=0",
        *flags,
    )
    lockstep("export", f"--model_dir={folder}/run", f"--output={folder}/export")
    return str(folder / "export")


def _predict(predictor: Predictor, data: Path) -> None:
    _empty_cache()
    job = PredictionJob(
        model=predictor,
        cluster=strategy.single_replica(),
        input=str(data),
        split=None,
        all_outputs=False,
        options=DataOptions(),
    )
    output = f"{data}.predictions.csv"
    job.write(output)
    os.remove(output)


def _empty_cache() -> None:
    shutil.rmtree(os.environ["LOCKSTEP_CACHE"], ignore_errors=True)
