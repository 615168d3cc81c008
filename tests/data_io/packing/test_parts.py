"""`pack` writes the same files on any workers and through a kill, and repeats no finished part."""

import pytest

import trainer
from data_io import discover
from data_io.base.errors import Faults, UserError
from data_io.packing import pack, parts
from data_io.sources.tfrecord.schemas import RecordFields
from tests import samples, two_workers
from trainer.cluster import workers

OPTIONS = pack.PackOptions(holdout=0, shard_bytes=(500, 1200))


@pytest.fixture
def photos(tmp_path):
    root = samples.write_images(tmp_path / "photos", *(f"{n % 3}/{n}.jpg" for n in range(48)))
    samples.write(root / "1" / "bad.jpg", "no image")
    return root


def pack_photos(photos, output, options=OPTIONS):
    faults = Faults(skip=True)
    pack.pack(discover.discover(str(photos), RecordFields(), faults), output, options, faults)
    return faults.descriptions


def contents(folder):
    return {path.relative_to(folder): x for path, x in samples.contents(folder).items()}


def noting_writes(note):
    write = parts.Part._write

    def write_and_note(part, *arguments):
        note(part.name)
        return write(part, *arguments)

    return write_and_note


def test_a_killed_pack_carries_on_unless_its_plan_has_changed(photos, tmp_path, monkeypatch):
    skipped = pack_photos(photos, tmp_path / "unbroken")
    written = []

    def note(name):
        written.append(int(name.removeprefix("train-")))
        if len(written) in (3, 5):
            raise KeyboardInterrupt

    monkeypatch.setattr(parts.Part, "_write", noting_writes(note))
    with pytest.raises(KeyboardInterrupt):
        pack_photos(photos, tmp_path / "killed", pack.PackOptions(2000, False, 0, (500, 1200)))
    with pytest.raises(KeyboardInterrupt):
        pack_photos(photos, tmp_path / "killed")
    with pytest.raises(UserError, match="did not finish"):
        samples.opened(tmp_path / "killed")
    assert pack_photos(photos, tmp_path / "killed") == skipped != []
    assert written == [0, 1, 2, 0, 1, 1, 2, 3]
    assert contents(tmp_path / "killed") == contents(tmp_path / "unbroken")


def test_loose_images_keep_their_fingerprint_when_they_are_packed_in_parts(photos, tmp_path):
    pack_photos(photos, tmp_path / "packed")
    loose = samples.opened(photos, skip_bad=True)["train"]
    assert samples.opened(tmp_path / "packed")["train"].fingerprint() == loose.fingerprint()


def pack_on_a_worker(index, output, photos):
    parts.Part._write = noting_writes(lambda name: print("Writes", name, flush=True))
    with workers.sharing_data_work(trainer.connect(trainer.Hardware())):
        pack_photos(photos, output)


def test_two_workers_share_the_parts_and_write_what_one_does(photos, tmp_path):
    statuses, printed = two_workers.run(pack_on_a_worker, tmp_path / "shared", photos)
    assert statuses == [0, 0], printed
    assert [[int(part[6:11]) for part in log.split("Writes ")[1:]] for log in printed] == [
        [0, 2],
        [1, 3],
    ]
    pack_photos(photos, tmp_path / "alone")
    assert contents(tmp_path / "shared") == contents(tmp_path / "alone")
