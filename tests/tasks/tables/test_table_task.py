"""`Arrays` on a table, from its raw columns to its raw answers."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given, settings
from hypothesis import strategies as st

import trainer
from data_io.dataset import DataOptions
from data_io.schema import Field
from tasks import from_keras
from tasks.arrays import Arrays
from tasks.tables import layers, outputs, text_columns
from tests import samples
from tests.samples import losses, tiny_run
from trainer.cli import config
from trainer.cli.main import main
from trainer.jobs.setup import sources
from trainer.jobs.setup.sampling import resolve_auto_settings
from trainer.jobs.setup.task_setup import prepare_task


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """With nothing set but the outputs' names and the length."""
    home = tmp_path_factory.mktemp("trained")
    frame = samples.orders(2000)
    frame.loc[::10, "y1"] = np.nan
    frame.loc[::7, "y2"] = None
    frame.to_csv(home / "t.csv", index=False, date_format="%d.%m.%Y")
    bindings = {"OUTPUTS": ["y1", "y2"], "TRAIN_STEPS": 250, "EVAL_EVERY": None}
    flags = {"gin_file": "arrays.gin", "data": home / "t.csv", "bindings": bindings}
    assert main(samples.command_line("train", model_dir=home / "run", **flags)) == 0
    assert main(samples.command_line("export", model_dir=home / "run", output=home / "model")) == 0
    return home


def prepared(frame, task, **options):
    opened = sources.open_sources(task, frame, None, trainer.Settings(data=DataOptions(**options)))
    prepare_task(task, opened, None)
    return opened


def test_each_kind_of_column_is_learnt_from_and_answers_are_in_the_users_words(
    trained, tmp_path, lockstep
):
    new = samples.orders(200, seed=1)
    new[new.columns[::-1]].drop(columns=["y1", "y2"]).to_parquet(tmp_path / "new.parquet")
    for name in ("a.csv", "a.jsonl", "a.parquet"):
        flags = {"input": tmp_path / "new.parquet", "output": tmp_path / name}
        lockstep("predict", model=trained / "model", **flags)
    found = pd.read_parquet(tmp_path / "a.parquet")
    assert found["order_id"].tolist() == new["order_id"].tolist()
    assert (found["y2"] == new["y2"]).mean() > 0.97
    assert np.median(np.abs(found["y1"] - new["y1"])) < 0.1 * new["y1"].std()
    as_text = {"dtype": {"order_id": str}}
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "a.csv", **as_text), found)
    pd.testing.assert_frame_equal(pd.read_json(tmp_path / "a.jsonl", lines=True, **as_text), found)
    shuffled = new.sample(frac=1, random_state=0)
    pd.testing.assert_frame_equal(trainer.predict(trained / "model", shuffled).sort_index(), found)


def test_the_bare_saved_model_equals_predict_with_gaps_and_an_unseen_category(
    trained, tmp_path, lockstep
):
    # Alone, this date could be either way round. It is read as training's were.
    text = 'Town,weight,urgent,day,box\nParis,,yes,02.03.2024,"[1, 0]"\nKÖLN,2500,,,\n'
    flags = {"input": samples.write(tmp_path / "new.csv", text), "output": tmp_path / "a.csv"}
    printed = lockstep("predict", model=trained / "model", **flags).err
    assert "'town' that training lacks" in printed and "such as 'Paris'." in printed
    assert "1 rows have a 'weight' far beyond" in printed
    answers = tf.saved_model.load(str(trained / "model")).signatures["serving_default"](
        town=tf.constant(["Paris", "KÖLN"]),
        weight=tf.constant([np.nan, 2500], tf.float64),
        urgent=tf.constant(["true", ""]),
        day=tf.constant(["2024-03-02", ""]),
        box=tf.constant([[1, 0], [np.nan, np.nan]], tf.float64),
    )
    found = pd.read_csv(tmp_path / "a.csv")
    np.testing.assert_allclose(found["y1"], answers["y1"], rtol=1e-9)
    assert found["y2"].tolist() == [x.decode() for x in answers["y2"].numpy()]
    assert found["y2"][0] == "weekend"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("town,weight,urgent,day\nUlm,1,no,\n", "lacks columns that the model takes: box"),
        ("town,weight,urgent,day,box\nUlm,heavy,no,,\n", "line 2: its 'weight' is 'heavy'"),
        ("town,weight,urgent,day,box\nUlm,1,no,12/25/2024,\n", "line 2.*--column=day:month_first"),
        ("town;weight;urgent;day;box\nUlm;2,125;no;;\n", "line 2.*--column=weight:decimal_comma"),
        ('town,weight,urgent,day,box\nUlm,1,no,,"[1,2,3]"\n', "line 2: its 'box'"),
    ],
)
def test_predict_refuses_columns_unlike_trainings(trained, tmp_path, lockstep, text, message):
    flags = {"input": samples.write(tmp_path / "new.csv", text), "output": tmp_path / "a.csv"}
    assert re.search(message, lockstep("predict", status=2, model=trained / "model", **flags).err)


def test_predict_writes_nothing_for_a_table_in_other_units_unless_told_to(
    trained, tmp_path, lockstep
):
    new = samples.orders(40, seed=4)
    new.assign(weight=new["weight"] * 1000).to_parquet(data := tmp_path / "grams.parquet")
    flags = {"model": trained / "model", "input": data, "output": tmp_path / "a.csv"}
    printed = lockstep("predict", status=2, **flags).err
    assert "'weight' is " in printed and "--allow_unfamiliar" in printed
    assert not list(tmp_path.glob("a.csv*"))
    lockstep("predict", allow_unfamiliar=True, **flags)
    assert len(pd.read_csv(tmp_path / "a.csv")) == 40


def test_scores_are_of_the_rows_that_have_each_target_and_stand_beside_a_baseline(
    trained, tmp_path, lockstep
):
    new = samples.orders(60, seed=2)
    new.loc[:19, "y1"], new.loc[50:, "y2"] = np.nan, None
    new.loc[0, "y2"] = "pigeon"
    new.to_csv(data := tmp_path / "new.csv", index=False)
    scored = json.loads(lockstep("evaluate", model_dir=trained / "run", data=data, json=True).out)
    lockstep("predict", model=trained / "model", input=data, output=tmp_path / "a.csv")
    found = pd.read_csv(tmp_path / "a.csv")
    misses = (found["y1"] - new["y1"])[20:]
    assert scored["y1/mae"] == pytest.approx(misses.abs().mean(), rel=1e-4)
    assert scored["y1/r2"] == pytest.approx(1 - (misses**2).mean() / new["y1"].var(ddof=0), 1e-4)
    assert scored["y2/accuracy"] == pytest.approx((found["y2"] == new["y2"])[:50].mean())
    low, high = scored["intervals"]["y1/r2"]
    assert 0.5 < low < scored["y1/r2"] < high < 1
    assert "Always the mean of training" in (trained / "run" / "report.html").read_text()


@pytest.mark.long
def test_packed_and_in_microbatches_on_replicas_it_is_the_same_run(table, tmp_path, lockstep):
    samples.orders(40, seed=3).to_csv(other := tmp_path / "other.csv", index=False)
    lockstep("pack", input=table, output=tmp_path / "packed", holdout=0)
    lockstep("train", eval_data=other, **tiny_run("arrays.gin", table, tmp_path / "one"))
    flags = tiny_run("arrays.gin", tmp_path / "packed", tmp_path / "two", MICROBATCH_SIZE=2)
    lockstep("train", eval_data=other, cpu_replicas=2, **flags)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-5)


def test_nothing_is_fitted_on_the_validation_split():
    frame = pd.DataFrame({"a": np.arange(40.0) / 4, "b": ["p", "q"] * 20, "y": np.arange(40.0) % 7})
    other = pd.DataFrame({"a": 1e6, "b": ["new"] * 9, "y": 1e9, "split": "validation"})
    prepared(frame, alone := Arrays(outputs="y"), holdout=0)
    prepared(pd.concat([frame.assign(split="train"), other]), both := Arrays(outputs="y"))
    np.testing.assert_equal(both.fitted, alone.fitted)


def test_a_group_stays_in_one_split_and_is_no_input():
    frame = samples.orders(200).assign(shop=np.arange(200) % 20)
    opened = prepared(frame, task := Arrays(outputs="y1"), group="shop")
    is_held = np.isin(np.arange(200), opened.held_out.indexes)
    assert (is_held.sum(), frame["shop"][is_held].nunique()) == (20, 2)
    assert task.identity()["INPUTS"] == ["box", "day", "town", "urgent", "weight", "y2"]


@pytest.mark.long
def test_a_photo_and_a_measurement_are_used_together(tmp_path, lockstep):
    rows = [(f"{n}.png", n % 2, n // 2 % 2) for n in range(80)]
    for seed, (name, channel, _) in enumerate(rows):
        samples.write(
            tmp_path / name, samples.encode(samples.picture(seed, channel=channel), "PNG")
        )
    lines = [f"{name},{size + 0.5},kind {channel}{size}" for name, channel, size in rows]
    data = samples.write(tmp_path / "t.csv", "\n".join(["photo,size,y", *lines, ",0.5,"]))
    bindings = {"OUTPUTS": ["y"], "TRAIN_STEPS": 60, "GLOBAL_BATCH_SIZE": 16, "EVAL_EVERY": None}
    bindings |= {"small_net.width": 4, "small_net.stages": 1, "small_net.depth": 1}
    bindings |= {"LEARNING_RATE": 0.01, "Arrays.backbone": samples.Unquoted("@small_net")}
    lockstep("train", gin_file="arrays.gin", data=data, model_dir=tmp_path / "r", bindings=bindings)
    lockstep("export", model_dir=tmp_path / "r", output=tmp_path / "model")
    lockstep("predict", model=tmp_path / "model", input=data, output=tmp_path / "a.csv")
    assert (
        pd.read_csv(tmp_path / "a.csv")["y"][:80].tolist() == pd.read_csv(data)["y"][:80].tolist()
    )


def test_a_curve_bends_at_its_knots_and_has_a_value_for_a_gap():
    layer = layers.Numbers([[-1.0, 0.0, 4.0]], width=1)
    layer.set_weights([np.zeros((1, 1)), np.array([[[1.0], [10.0], [100.0]]]), np.zeros(1)])
    found = layer([tf.constant([[-9.0], [-0.5], [1.0], [9.0], [0]]), tf.one_hot([1] * 4 + [0], 1)])
    np.testing.assert_allclose(found[:, 0], [-1, -0.5, 2.5, 10, 400], rtol=1e-6)


def test_the_best_answer_for_a_skewed_amount_is_its_mean():
    amounts = np.random.default_rng(0).lognormal(0, 1.2, 500)
    prepared(pd.DataFrame({"a": 1.5, "y": amounts}), task := Arrays(outputs="y"), holdout=0)
    output = outputs.RegressionColumn("y", task.schema.fields["y"], task.fitted["outputs"]["y"])
    assert output.fitted["by_ratio"]
    target, tries = output.target(tf.constant(amounts)), np.linspace(-1, 1, 41, dtype="f4")
    best = min(tries, key=lambda x: np.mean(output.loss(target, tf.fill([500, 1], x))))
    assert float(output.predictions(tf.constant([[best]]))["y"][0]) == pytest.approx(
        amounts.mean(), rel=0.02
    )


def test_a_few_wild_values_leave_features_and_targets_tame():
    frame = pd.DataFrame({"a": np.linspace(0, 1, 200), "y": np.linspace(-1, 1, 200)})
    frame.loc[0] = 1e30, -1e12
    prepared(frame, task := Arrays(outputs="y"), holdout=0)
    features, targets = task.preprocess({x: tf.constant(frame[x]) for x in frame}, None)
    assert np.max(task.losses(targets, task.build_model()(features))["y/loss"]) < 1000
    assert np.std(targets["y"][1:]) > 0.1


@settings(max_examples=15)
@given(st.lists(st.datetimes(), min_size=1), st.sampled_from(["", "Z", "+05:30", "-03:30"]))
def test_the_graph_reads_dates_as_python_does(times, zone):
    texts = [time.isoformat(timespec="seconds") + zone for time in times]
    seconds = np.array(times, "datetime64[s]").astype(np.int64)
    expected = seconds - {"+05:30": 19800, "-03:30": -12600}.get(zone, 0)
    found = text_columns.as_numbers(tf.constant(texts), "day", Field("float64", kind="date"))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"outputs": ["Y1"]}, "no such column.*y1"),
        ({"outputs": ["y2", "y2_score"]}, "name 'y2_score'"),
        ({"outputs": "ticked"}, "always 'Yes'"),
        ({"outputs": {"town": "regression"}}, "cannot be the output of a regression"),
        ({"outputs": {"y2": "binary"}}, "a binary output has two"),
        ({"outputs": "y1", "inputs": ["wieght"]}, "no column 'wieght'.*weight"),
    ],
)
def test_a_mistake_in_the_columns_names_is_explained(task, message):
    with pytest.raises(trainer.UserError, match=message):
        prepared(samples.orders(50).assign(y2_score=1.5, ticked=["Yes", None] * 25), Arrays(**task))


def test_the_length_suits_the_table_and_arrays_keep_theirs(table, arrays):
    def chosen(data):
        parsed = config.parse(["arrays.gin"], [])
        task, given = parsed.task(), parsed.settings()
        found = resolve_auto_settings(
            task, sources.open_sources(task, data, None, given).train, given
        )
        return found.train_steps, found.eval_every

    assert (chosen(table), chosen(arrays)) == ((500, 25), (5000, 1000))


def test_any_names_can_be_exported_and_each_reaches_its_own_column(tmp_path):
    names = ["class", "Class", "A", "a", "km/h", "km h", "重量", "价格", "2nd", "None", 7]
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, len(names))), columns=names)
    trainer.train(task := Arrays(outputs=["7"]), frame, tmp_path / "run", trainer.Settings(2))
    trainer.export(task, tmp_path / "run", tmp_path / "model")
    model = tf.saved_model.load(str(tmp_path / "model"))
    facts = json.loads((tmp_path / "model" / "assets.extra" / "lockstep.json").read_text())
    given = {name: tf.constant(frame[name]) for name in names[:-1]}
    renamed = {facts["serving_names"].get(name, name): given[name] for name in given}
    found = model.signatures["serving_default"](**renamed)
    np.testing.assert_array_equal(found["7"], model.predict(given)["7"])


def test_a_keras_model_is_not_given_a_gap():
    def build():
        (model := tf_keras.Sequential([tf_keras.Input([1])])).compile("sgd", "mse")
        return model

    with pytest.raises(trainer.UserError, match="row 7: 'weight' is nan"):
        prepared(samples.orders(20), from_keras(build, x="weight", y="y1"), holdout=0)
