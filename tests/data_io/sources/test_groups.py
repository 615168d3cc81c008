"""A group never lies in two splits."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from data_io.base.errors import UserError
from data_io.sources import groups, protocols
from data_io.splitting import choosing
from tests import samples

PATTERN = r"part(\d+)_"


@given(st.integers(0, 1000), st.sampled_from([0.1, 0.3]))
def test_whole_groups_are_held_out_with_their_copies_and_no_class_loses_all(seed, fraction):
    rng = np.random.default_rng(seed)
    group = rng.permutation(np.repeat(np.arange(40), rng.integers(1, 7, 40)))
    labels, digests = np.minimum(group // 3, 2), rng.integers(1 << 60, size=len(group), dtype="u8")
    digests[np.argmax(group == 20)] = digests[np.argmax(group == 30)]
    held = choosing.choose_by_group(
        groups.merged(groups.number_groups(map(str, group)), digests), fraction, labels
    )
    kept = np.delete(np.arange(len(group)), held)
    assert not {*group[held]} & {*group[kept]} and not {*digests[held]} & {*digests[kept]}
    assert {*labels[held]} == {*labels[kept]} == {0, 1, 2}


@pytest.fixture
def parts(tmp_path):
    """Twelve parts, each photographed at three exposures, and a table of them."""
    rows = ["image,label,Part No"]
    for part in range(12):
        for shot in range(3):
            name, photo = (
                f"{'ab'[part % 2]}/part{part}_{shot}.png",
                np.asarray(samples.picture(part)),
            )
            samples.write(
                tmp_path / "photos" / name,
                samples.encode(Image.fromarray(photo + photo // 2 * shot), "PNG"),
            )
            letter = "Aa\N{FULLWIDTH LATIN CAPITAL LETTER A}"[shot]  # As three people typed it.
            rows.append(f"photos/{name},{name[0]},{letter}{part}")
    samples.write(tmp_path / "parts.csv", "\n".join(rows))
    return tmp_path


@pytest.mark.parametrize(("data", "rule"), [("parts.csv", "part no"), ("photos", PATTERN)])
def test_packed_data_keeps_its_groups_apart_and_knows_them(parts, lockstep, data, rule):
    lockstep("pack", input=parts / data, output=parts / "packed", group=rule, holdout=0.3)
    train, validation = samples.opened(parts / "packed").values()
    kept, held = (
        {x.split("part")[1][:-6] for x in s.names(range(len(s)))} for s in (train, validation)
    )
    assert (len(kept), len(held), len(kept & held)) == (8, 4, 0)
    assert len(set(protocols.group_numbers(validation))) == 4


def test_inspect_finds_photos_of_one_part_until_they_are_grouped(parts, lockstep):
    printed = lockstep("inspect", data=parts / "parts.csv").out
    assert "Near-duplicates: 36 images of train" in printed and "--group=" in printed
    summary = json.loads(lockstep("inspect", data=parts / "photos", group=PATTERN, json=True).out)
    assert (summary["splits"]["train"]["groups"], summary["near_duplicates"]) == (12, [])


def test_a_group_in_two_splits_is_refused(tmp_path):
    samples.write_images(
        tmp_path, "train/a/part1_0.jpg", "train/b/part2_0.jpg", "test/a/part1_1.jpg"
    )
    with pytest.raises(UserError, match=r"1 groups lie in both .* One is '1', with .*part1_"):
        samples.opened(tmp_path, group=PATTERN)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("partn0", "no such column. Did you mean 'Part No'"),
        (r"lot(\d)", "finds nothing in"),
        ("(", "missing \\)"),
    ],
)
def test_a_rule_that_gives_no_groups_is_refused(parts, rule, message):
    with pytest.raises(UserError, match=message):
        samples.opened(parts / "parts.csv", group=rule)


def test_other_photos_of_a_part_are_not_mixed_in_and_do_not_pass_for_unseen(parts, lockstep):
    for part in range(12):
        name = f"again/{'abc'[part % 2 + (part == 1)]}/part{part}_9.png"
        samples.write(parts / name, samples.encode(samples.picture(part + 50), "PNG"))
    line = samples.tiny_run("classify_small.gin", parts / "photos", parts / "run", TRAIN_STEPS=1)
    said = lockstep("train", group=PATTERN, holdout=0.3, mix=f"{parts}/again:0.5", **line).err
    assert "4 examples of groups that are kept" in said and "32 training and 12 validation" in said
    assert "which are added: c." in said
    scored = lockstep("evaluate", model_dir=parts / "run", data=parts / "again")
    assert "8 of these 12 groups were trained on" in scored.err
