"""A small file cannot cost much time or memory, however it is nested or aliased."""

import json

import pytest
import yaml

from data_io.base.errors import UserError
from data_io.base.limits import MAX_NESTING
from data_io.base.parsing import parse_json, parse_yaml
from tasks.garden import experiment
from tests import samples
from tests.layouts import BOX, LINE, boxed, build, meaning

ALIASES = "\n".join(
    [
        "a0: &a0 [x,x,x,x,x,x,x,x,x]",
        *(f"a{n}: &a{n} [{','.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 10)),
        "names: *a9",
    ]
)
MERGES = "\n".join(
    ["a0: &a0 {x: 1}", *(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}" for n in range(1, 40))]
)
CHAIN = "\n".join(["a0: &a0 [x]", *(f"a{n}: &a{n} [*a{n - 1}]" for n in range(1, 200))])
LABELS = {"a.txt": LINE.format(0)}


def nested(depth, opening="[", closing="]"):
    return opening * depth + closing * depth


def files_nested_to(depth):
    """By kind: the images, the other files, and which to pass as the data."""
    lists = nested(depth)
    coco = f'{{"categories": [{{"id": 1, "name": {lists}}}], "images": [], "annotations": []}}'
    label_map = f"item {{ id: 1 name: 'ant' {nested(10 * depth, 'x {', '}')} }}"
    return {
        "yolo": ("a.png", LABELS | {"data.yaml": f"names: {lists}"}, ""),
        "coco": ("a.png", {"a.json": coco}, ""),
        "labelme": ("a.png", {"a.json": f'{{"imagePath": "a.png", "shapes": {lists}}}'}, ""),
        "rows": ("a.png", {"t.jsonl": f'{{"file": "a.png", "bbox": {lists}}}'}, "t.jsonl"),
        "lines": ("", {"t.jsonl": f'{{"text": {lists}}}'}, "t.jsonl"),
        "voc": ("a.png", {"a.xml": f"<annotation>{nested(depth, '<a>', '</a>')}</annotation>"}, ""),
        "pbtxt": ("", {"train.record": [boxed(1)], "m.pbtxt": label_map}, ""),
    }


def the_refusal(printed):
    (line,) = (line for line in printed.err.splitlines() if not line.startswith("Reading "))
    return line


@pytest.mark.parametrize("depth", [300, 5000])
@pytest.mark.parametrize("kind", files_nested_to(1))
def test_deeply_nested_data_is_refused_in_one_line(tmp_path, lockstep, kind, depth):
    images, files, name = files_nested_to(depth)[kind]
    printed = lockstep("inspect", data=build(tmp_path, images, files) / name, status=2)
    assert "nested more than 64 levels deep" in the_refusal(printed)


@pytest.mark.parametrize("depth", [100, 5000])
def test_a_deeply_nested_gin_file_is_refused_in_one_line(tmp_path, lockstep, depth):
    path = samples.write(tmp_path / "deep.gin", f"INPUTS = {nested(depth)}")
    printed = lockstep("train", gin_file=path, model_dir=tmp_path / "run", status=2)
    assert "deep.gin" in the_refusal(printed) and "nested" in printed.err


def test_a_deeply_nested_file_of_a_run_is_refused_in_one_line(tmp_path, lockstep):
    samples.write(tmp_path / "export/assets.extra/lockstep.json", nested(100_000))
    flags = {"model": tmp_path / "export", "input": tmp_path, "output": tmp_path / "a.csv"}
    assert the_refusal(lockstep("predict", status=2, **flags))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ALIASES, "aliases of .* stand for over"),
        (MERGES, "aliases of .* stand for over"),
        (f"a: &a {'x' * 10_000}\nb: [{'*a,' * 1000}]", "aliases of .* stand for over"),
        (CHAIN, "nested more than"),
        ("a: &a [*a]", r"\*a does not follow a whole value"),
    ],
    ids=["lists", "merges", "long text", "chain", "loop"],
)
def test_yaml_aliases_that_stand_for_too_much_are_refused(tmp_path, text, cause):
    build(tmp_path, "a.png", LABELS | {"data.yaml": f"nc: 1\n{text}"})
    with pytest.raises(UserError, match=cause):
        samples.opened(tmp_path)
    with pytest.raises(UserError, match=cause):
        experiment.read_overrides(tmp_path / "data.yaml")


def test_a_key_of_an_experiment_cannot_nest_by_its_dots():
    with pytest.raises(UserError, match="nested more than"):
        experiment.read_overrides({"a." * 5000 + "b": 1})


def test_ordinary_anchors_and_merges_are_read(tmp_path):
    config = "kinds: &kinds [ant, bee]\nusual: &usual {names: *kinds, nc: 5}\n<<: *usual\nnc: 2"
    build(tmp_path, "a.png", {"a.txt": LINE.format(1), "data.yaml": config})
    assert meaning(samples.opened(tmp_path)) == {"train": [[("bee", *BOX)]]}
    text = "train: &data {size: 8, seed: 1}\nvalidation: {<<: *data, seed: 2}"
    ((_, values),) = experiment.read_overrides(samples.write(tmp_path / "garden.yaml", text))
    assert values == {"train": {"size": 8, "seed": 1}, "validation": {"size": 8, "seed": 2}}


def test_the_limit_is_on_depth_and_not_on_brackets():
    deepest = nested(MAX_NESTING)
    assert parse_json(deepest) == parse_yaml(deepest, "text", yaml.SafeLoader)
    wide = [["\\", '"' + "[" * 100, {"é": []}]] * 100
    assert parse_json(json.dumps(wide, ensure_ascii=False)) == wide
    with pytest.raises(RecursionError):
        parse_json(f"[{deepest}]")
    with pytest.raises(UserError, match="nested more than"):
        parse_yaml(f"[{deepest}]", "text", yaml.SafeLoader)
