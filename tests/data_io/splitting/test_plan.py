"""The holdout stands for new data: it keeps what is tied together on one side."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import trainer
from data_io.dataset import DataOptions
from data_io.images import perceptual_hash
from data_io.splitting import near_duplicates
from data_io.splitting.columns import is_named_for_groups
from tasks.arrays import Arrays
from tasks.classification import ImageClassification
from tests import samples
from trainer.jobs.setup.sources import open_sources


def customers(name="customer_id", count=200):
    """Each customer's label is a coin's toss, and is the same in all eight rows."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: 1000 + np.arange(count), "age": rng.integers(18, 80, count)})
    table["y"] = rng.choice(["yes", "no"], count)
    table = table.loc[table.index.repeat(8)].sample(frac=1, random_state=0)
    return table.assign(basket=rng.normal(50, 9, len(table))).reset_index(drop=True)


def drifting(count=1000):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"when": pd.date_range("2020-01-01", periods=count, freq="6h")})
    table["x"] = rng.normal(size=count)
    return table.assign(y=table.x + 0.3 * rng.normal(size=count).cumsum())


def divide(data, task=None, **options):
    settings = trainer.Settings(data=DataOptions(**options))
    return open_sources(task or Arrays(outputs=["y"]), data, None, settings)


def sides(table, sources):
    is_held = np.isin(np.arange(len(table)), sources.held_out.indexes)
    return table[~is_held], table[is_held]


@pytest.mark.parametrize("name", ["customer_id", "PatientID", "Kunde"])
@pytest.mark.parametrize("as_text", [False, True])
def test_no_customer_lies_on_both_sides(name, as_text):
    table = customers(name)
    if as_text:
        table[name] = "c" + table[name].astype(str)
    sources = divide(table)
    train, held = sides(table, sources)
    assert len(held) == 160
    assert not set(train[name]) & set(held[name])
    assert f"whole groups of '{name}'" in sources.held_out.description
    assert (name in sources.train.schema.fields) == (name == "Kunde")


def test_customers_are_found_by_a_value_that_only_their_own_rows_share():
    table = customers()
    table["income"] = np.random.default_rng(1).uniform(1e4, 1e5, 200)[table.customer_id - 1000]
    train, held = sides(table, divide(table.drop(columns="customer_id")))
    assert not set(train.customer_id) & set(held.customer_id)


def test_the_groups_do_not_depend_on_the_order_of_the_rows():
    table = customers()
    reordered = table[::-1].reset_index(drop=True)
    held = [set(sides(each, divide(each))[1].customer_id) for each in (table, reordered)]
    assert held[0] == held[1]


def test_a_row_without_a_customer_is_a_group_of_its_own():
    table = customers()
    table["customer_id"] = table.customer_id.mask(table.customer_id < 1100)
    _, held = sides(table, divide(table.drop(columns="age")))
    assert 0.2 < held.customer_id.isna().mean() < 0.8


def test_categories_measurements_and_a_recommenders_users_are_not_groups():
    rng = np.random.default_rng(0)
    city, user, size = rng.integers(0, 80, (3, 3000))
    table = pd.DataFrame({"city": [f"c{x}" for x in city], "user": user, "size": size})
    table["area"] = size**2
    table["y"] = rng.normal(size=80)[city] + rng.normal(size=80)[user] + size / 20
    task = Arrays(outputs=["y"], inputs=["city", "user", "size", "area"])
    found = divide(table, task)
    assert "no groups and no drift" in found.held_out.description
    at_random = divide(table, task, holdout_by="random")
    assert found.held_out.indexes.tolist() == at_random.held_out.indexes.tolist()


def test_only_a_name_that_is_all_about_the_group_counts():
    assert all(map(is_named_for_groups, ["user", "PatientID", "part_no", "subject_id", "userid"]))
    assert not any(map(is_named_for_groups, ["age_group", "customer_type", "parts", "id"]))


def test_the_latest_rows_are_held_out_if_the_target_moves_with_time():
    table = drifting().sample(frac=1, random_state=0).reset_index(drop=True)
    sources = divide(table)
    train, held = sides(table, sources)
    assert (len(held), train.when.max() < held.when.min()) == (100, True)
    assert "the latest rows by 'when'" in sources.held_out.description


def test_a_date_is_not_the_time_if_nothing_moves_with_it_or_it_is_a_birthday():
    steady = drifting().assign(y=lambda table: table.x)
    assert "random" in divide(steady).held_out.description
    assert (
        "random" in divide(drifting().rename(columns={"when": "birth_date"})).held_out.description
    )


def test_a_year_is_the_time_only_if_the_rows_follow_it():
    table = drifting().assign(year=np.arange(1000) // 20 + 1970).drop(columns="when")
    assert "latest rows by 'year'" in divide(table).held_out.description
    assert "latest" not in divide(table.sample(frac=1, random_state=0)).held_out.description


def test_machines_that_run_side_by_side_are_divided_by_time_and_stay_an_input():
    table = pd.concat(
        [drifting(100).assign(machine=f"m{n}", y=lambda t, n=n: t.y + n / 9) for n in range(12)]
    )
    sources = divide(table.reset_index(drop=True))
    assert "the latest rows by 'when'" in sources.held_out.description
    assert "machine" in sources.train.schema.fields


def test_parts_that_follow_each_other_are_held_out_whole_and_last():
    table = drifting().assign(part=[f"p{n // 7}" for n in range(1000)])
    table["y"] += np.random.default_rng(1).normal(0, 3, 1000)
    train, held = sides(table, divide(table))
    assert train.when.max() < held.when.min()
    assert not set(train.part) & set(held.part)


def test_a_few_large_groups_count_if_they_fix_the_target():
    rng = np.random.default_rng(0)
    store = rng.integers(0, 30, 3000)
    table = pd.DataFrame({"store": [f"s{n}" for n in store], "x": rng.normal(size=3000)})
    table["area"], table["y"] = rng.normal(size=(2, 30))[:, store]
    train, held = sides(table, divide(table))
    assert not set(train.store) & set(held.store)


def test_a_measurement_with_a_groups_name_stays_an_input():
    table = drifting().drop(columns="when").assign(engine=np.arange(1000) % 25 / 10 + 1)
    assert "engine" in divide(table).train.schema.fields
    in_whole_numbers = table.assign(engine=(1000 * table.engine).round(), y=table.x + table.engine)
    assert "engine" in divide(in_whole_numbers).train.schema.fields


def test_classes_that_were_collected_in_turn_are_all_trained_on_and_scored():
    table = drifting().assign(y=np.repeat(["a", "b", "c"], [500, 420, 80]))
    _, held = sides(table, divide(table))
    assert held.y.value_counts().to_dict() == {"a": 50, "b": 42, "c": 8}
    assert held.index[:50].tolist() == list(range(450, 500))


def test_a_time_that_cannot_divide_the_rows_or_the_groups_is_refused():
    table = customers().assign(day=np.arange(1600), same=3.0)
    with pytest.raises(trainer.UserError, match="most rows are at one time"):
        divide(table, holdout_by="same")
    with pytest.raises(trainer.UserError, match="most groups of --group begin early"):
        divide(table, holdout_by="day", group="customer_id")
    with pytest.raises(trainer.UserError, match="nothing is held out"):
        divide(table, holdout_by="day", holdout=0)


def test_customers_that_are_held_out_are_not_mixed_in_and_a_given_split_is_remarked(
    tmp_path, capsys
):
    table = customers()
    table.assign(basket=table.basket + 1).to_csv(tmp_path / "more.csv", index=False)
    assert len(divide(table, mix={str(tmp_path / "more.csv"): 0.5}).train) == 2 * 1440
    divide(table.assign(split=["train", "val"] * 800))
    assert "validation examples share their 'customer_id' with training" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"group": "unit_number"}])
def test_equal_rows_of_idle_machines_do_not_join_them(options):
    rng = np.random.default_rng(0)
    load = rng.normal(size=800) * (np.arange(800) % 20 > 3)
    table = pd.DataFrame({"unit_number": np.arange(800) // 20, "load": load, "y": 2 * load})
    assert sides(table, divide(table, **options))[1].unit_number.value_counts().tolist() == [20] * 4


def test_flags_take_the_place_of_the_search():
    table = customers().assign(day=np.arange(1600))
    train, held = sides(table, divide(table, holdout_by="random"))
    assert set(train.customer_id) & set(held.customer_id)
    assert sides(table, divide(table, holdout_by="day"))[1].day.min() == 1440
    train, held = sides(table, divide(table, group="age"))
    assert not set(train.age) & set(held.age)
    with pytest.raises(trainer.UserError, match=r"--holdout_by is 'dya'.*'day'"):
        divide(table, holdout_by="dya")


def test_equal_rows_are_scored_only_where_new_data_would_repeat_them_too(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.integers(0, 5, 300), "b": rng.choice(["u", "v"], 300)})
    table["y"] = table.a * 1.5
    counts = []
    for rows in table, table.assign(c=rng.normal(size=300)):
        task = Arrays(outputs=["y"])
        sources = open_sources(task, rows[:200], rows[150:], trainer.Settings())
        counts.append(len(sources.without_trained(sources.examples(task), ()).validation))
    assert counts == [150, 100]


# Images.


def photo(part, exposure=1.0):
    blocks = np.random.default_rng(part).uniform(30, 220, (8, 8))
    noise = np.random.default_rng([part, int(100 * exposure)]).normal(0, 3, (32, 32))
    return np.uint8(np.kron(blocks, np.ones((4, 4))) * exposure + noise)


def write_parts(folder, parts=40):
    for part, shot in np.ndindex(parts, 3):
        image = Image.fromarray(photo(part, 0.8 + 0.1 * shot))
        samples.write(folder / f"{'ab'[part % 2]}/{part}_{shot}.jpg", samples.encode(image))
    return folder


def parts_in(source):
    return {name.split("_")[0] for name in source.names(range(len(source)))}


def test_photos_of_one_part_stay_on_one_side_loose_or_packed(tmp_path, lockstep):
    sources = divide(write_parts(tmp_path / "loose"), ImageClassification())
    assert (len(sources.validation), len(parts_in(sources.validation))) == (12, 4)
    assert not parts_in(sources.train) & parts_in(sources.validation)

    lockstep("pack", input=tmp_path / "loose", output=tmp_path / "divided")
    assert parts_in(samples.opened(tmp_path / "divided")["validation"]) == parts_in(
        sources.validation
    )
    lockstep("pack", input=tmp_path / "loose", output=tmp_path / "whole", holdout=0)
    packed = divide(tmp_path / "whole", ImageClassification())
    assert parts_in(packed.validation) == parts_in(sources.validation)


def test_photos_of_one_part_stay_on_one_side_in_an_array():
    images = np.array([photo(n // 3, 0.8 + 0.1 * (n % 3)) for n in range(120)])
    data = {"image": images[..., None], "label": np.arange(120) // 3 % 2}
    held = divide(data, ImageClassification()).held_out.indexes
    assert np.unique(held // 3, return_counts=True)[1].tolist() == [3] * 4


def test_a_column_of_a_list_keeps_unlike_photos_of_one_part_together(tmp_path):
    lines = ["image,label,tile_id,width"]
    for n in range(90):
        samples.write(tmp_path / f"{n // 3}_{n}.jpg", samples.encode(Image.fromarray(photo(n))))
        lines.append(f"{n // 3}_{n}.jpg,{'ab'[n // 3 % 2]},t{n // 3},32")
    sources = divide(samples.write(tmp_path / "list.csv", "\n".join(lines)), ImageClassification())
    assert "whole groups of 'tile_id'" in sources.held_out.description
    assert not parts_in(sources.train) & parts_in(sources.validation)


def test_no_real_tile_lies_on_both_sides(shared_data):
    table = pd.read_csv(shared_data / "tiles.csv").set_index("image")
    sources = divide(shared_data / "tiles.csv", ImageClassification())
    train, held = (
        set(table.group[x.names(range(len(x)))]) for x in (sources.train, sources.validation)
    )
    assert len(held) > 10
    assert not train & held


def test_images_that_all_look_alike_are_not_one_group():
    rng = np.random.default_rng(0)
    thumbnails = np.round(rng.uniform(0, 255, (16, 16)) + rng.normal(0, 12, (200, 16, 16)))
    thumbnails[1] = thumbnails[0] + 5
    clusters = near_duplicates.find_clusters(perceptual_hash.hash_thumbnails(thumbnails), None)
    assert np.bincount(clusters).max() <= 40
    assert clusters[0] == clusters[1]


@pytest.mark.parametrize("as_video", [False, True])
def test_many_photos_of_one_part_are_one_group(as_video):
    rng = np.random.default_rng(0)
    changes = rng.normal(0, 10 if as_video else 25, (8, 60, 16, 16))
    thumbnails = rng.uniform(0, 255, (8, 1, 16, 16)) + (changes.cumsum(1) if as_video else changes)
    hashes = perceptual_hash.hash_thumbnails(thumbnails.reshape(-1, 16, 16).round())
    clusters = near_duplicates.find_clusters(hashes, None).reshape(8, 60)
    assert (len(np.unique(clusters)), np.ptp(clusters, axis=1).max()) == (8, 0)


def test_an_image_of_any_colour_space_has_a_hash():
    grey = Image.fromarray(photo(0))
    lab = Image.merge("LAB", [grey] * 3)
    assert perceptual_hash.hash_image(lab).tolist() == perceptual_hash.hash_image(grey).tolist()


def test_a_list_of_images_is_held_out_by_its_dates_and_keeps_its_parts_when_packed(
    tmp_path, lockstep
):
    lines = ["image,label,taken,part"]
    for n in range(100):
        samples.write(tmp_path / f"{n}_.jpg", samples.encode(Image.fromarray(photo(n))))
        lines.append(f"{n}_.jpg,{'ab'[n % 2]},{np.datetime64('2024-01-01') + n},{n // 5}")
    path = samples.write(tmp_path / "list.csv", "\n".join(lines))
    latest = divide(path, ImageClassification(), holdout_by="taken").validation
    assert parts_in(latest) == set(map(str, range(90, 100)))
    refusal = lockstep("pack", input=path, output=tmp_path / "packed", holdout=0, status=2).err
    assert "--group=part" in refusal


def test_sorting_finds_nearly_all_of_the_pairs_that_comparing_each_would():
    rng = np.random.default_rng(0)
    bits = rng.random((5000, 256)) < 0.5
    both = np.concatenate([bits, bits ^ (rng.random(bits.shape) < 40 / 256)])
    pairs = perceptual_hash.close_pairs(np.packbits(both, axis=1).view("<u8"), 60)
    assert set(abs(pairs[:, 0] - pairs[:, 1])) == {5000}
    assert len(set(pairs[:, 0] % 5000)) > 4900


def test_a_training_image_that_was_copied_or_saved_again_is_not_scored(tmp_path):
    for n in range(30):
        image = Image.fromarray(photo(n))
        if n < 20:
            samples.write(tmp_path / f"train/{'ab'[n % 2]}/{n}.png", samples.encode(image, "PNG"))
        if n >= 10:
            copy = (
                samples.encode(image, "PNG") if n < 15 else samples.encode(image.resize((64, 64)))
            )
            samples.write(tmp_path / f"val/{'ab'[n % 2]}/{n}_.png", copy)
    task = ImageClassification()
    sources = divide(tmp_path, task)
    scored = sources.without_trained(sources.examples(task), ()).validation
    assert parts_in(scored) == {f"val/{'ab'[n % 2]}/{n}" for n in range(20, 30)}
