"""Random sequences of commands, moves, stops and changed settings, among a user's own files."""

import json
import random
import re
import signal
from unittest import mock

import pytest

from tests import samples
from tests.samples import write
from trainer.cli.main import main
from trainer.reporting.log import ChiefLog
from trainer.store.checkpoints import Checkpoints
from trainer.store.record import RunRecord

MONITORS = ("min:loss", "max:loss", "max:y2/accuracy", "max:mistyped")
FOREIGN = (
    *("notes.txt", "labels.csv", "photos/1.jpg", "run/notes.txt", "run/checkpoints/mine.h5"),
    *("run/.partial-draft", "export/assets/card.md", "export/variables/mine.npy", "answers.csv"),
)


class Killed(BaseException):
    pass


class Project:
    """A user's folder, and what must be true of it by their own account of what they did."""

    def __init__(self, home, rng, capsys):
        self.home, self.rng, self.capsys = home, rng, capsys
        self.data = samples.save_arrays(home / "data", samples.planted(40))
        for nth in (1, 2):
            samples.save_arrays(home / f"validation{nth}", samples.planted(9, seed=nth))
        self.foreign = {x.relative_to(home): y for x, y in samples.contents(home).items()}
        self.steps, self.rate, self.monitor, self.validation = 8, 0.01, MONITORS[0], "validation1"
        self.rates, self.yardsticks = {}, {}  # By step.
        self.is_concluded = False

    def command(self, name, **flags):
        before = samples.contents(self.home)
        self.capsys.readouterr()
        status, printed = main(samples.command_line(name, **flags)), self.capsys.readouterr()
        assert status in (0, 2, 143), printed.err
        assert status != 2 or samples.contents(self.home) == before, printed.err
        return status, printed.out

    def train(self):
        rng, run = self.rng, self.home / "run"
        stop, logging = rng.choice([None, None, "signal", "kill"]), ChiefLog.train
        stop_at = max(self.rates, default=0) + rng.choice([0, 2, 4])

        def logged(log, step, *rest):
            speed = logging(log, step, *rest)
            self.is_concluded = False
            self.rates = {n: x for n, x in self.rates.items() if n < step} | {step: self.rate}
            if stop == "kill" and step >= stop_at:
                raise Killed
            if stop == "signal" and step >= stop_at:
                signal.raise_signal(signal.SIGTERM)
            return speed

        def scored(log, step, *rest, scoring=ChiefLog.validation):
            scoring(log, step, *rest)
            self.yardsticks[step] = self.monitor, self.validation

        bindings = {"TRAIN_STEPS": self.steps, "LEARNING_RATE": self.rate, "EVAL_EVERY": 4}
        bindings |= {"CHECKPOINT_EVERY": 6, "Settings.keep_checkpoints": 1}
        bindings |= {"Optimization.schedule": "constant", "Optimization.warmup": 0}
        line = samples.tiny_run("arrays.gin", self.data, run, **bindings)
        line["bindings"]["Settings.monitor"] = self.monitor
        with mock.patch.multiple(ChiefLog, train=logged, validation=scored):
            try:
                status, _ = self.command("train", eval_data=self.home / self.validation, **line)
            except Killed:
                return
        self.is_concluded |= status == 0
        if status == 2:  # As the user would, on reading the message.
            self.steps, self.monitor = max(self.rates, default=0) + 4, MONITORS[0]

    def change_and_train(self):
        rng = self.rng
        self.steps = max(2, self.steps + rng.choice([-4, 0, 4, 8, 8]))
        name, choices = rng.choice(
            [
                ("rate", (0.01, 0.1, 0.5)),
                ("monitor", MONITORS),
                ("validation", ("validation1", "validation2")),
            ]
        )
        setattr(self, name, rng.choice(choices))
        self.train()

    def move_data(self):
        old, new = self.data.name, f"data{self.rng.randrange(10**6)}"
        self.data = self.data.rename(self.home / new)
        moved = {x: x.parent.with_name(new) / x.name for x in self.foreign if x.parts[0] == old}
        self.foreign = {moved.get(path, path): x for path, x in self.foreign.items()}

    def move_run_and_back(self):
        if (run := self.home / "run").exists():
            moved = run.rename(self.home / "elsewhere")
            self.command("evaluate", model_dir=moved)
            moved.rename(run)

    def save_a_file(self):
        name = self.rng.choice(FOREIGN)
        if not name.startswith("export") or (self.home / "export").exists():
            path = write(self.home / name, f"id,label\r\n{self.rng.random():.3},mine\r\n")
            self.foreign[path.relative_to(self.home)] = path.read_bytes()

    def export(self):
        output = self.rng.choice(["export", "export", "export", "validation1", "run", "."])
        self.command("export", model_dir=self.home / "run", output=self.home / output)

    def predict(self):
        output = self.home / self.rng.choice(["answers.csv", "labels.csv"])
        self.command("predict", model=self.home / "export", input=self.data, output=output)

    def report(self):
        self.command("report", model_dir=self.home / "run")

    def check(self):
        assert {path: (self.home / path).read_bytes() for path in self.foreign} == self.foreign
        run = self.home / "run"
        if not (saved := Checkpoints(str(run))).steps():
            return
        record, trained = RunRecord.load(str(run)), samples.logged(run)
        assert [line["step"] for line in trained] == list(range(2, trained[-1]["step"] + 1, 2))
        for line in trained:
            period = [x for x in record.history if x.after < line["step"]][-1]
            rates = self.rates[line["step"]], period.settings["optimization"]["learning_rate"]
            assert rates == pytest.approx([line["learning_rate"]] * 2)
        best = saved.choose("best").progress.step
        if self.is_concluded:
            self.check_the_best(best, trained[-1]["step"])

    def check_the_best(self, best, last):
        run = self.home / "run"
        lines = {line["step"]: line for line in samples.logged(run, "validation")}
        direction, name = self.yardsticks[last][0].split(":")
        assert self.yardsticks[best] == self.yardsticks[last]
        for step in sorted(lines, reverse=True):
            if self.yardsticks[step] != self.yardsticks[last]:
                break
            pair = lines[step][name], lines[best][name]
            assert {"min": min, "max": max}[direction](pair) == lines[best][name]
        page = (run / "report.html").read_text()
        assert f"{name}<strong>{lines[best][name]:.4g}</strong>at step {best}," in page
        assert re.search(rf"step {last} of {last}\b", page)

    def check_the_score(self):
        if self.is_concluded:
            _, printed = self.command("evaluate", model_dir=self.home / "run", json=True)
            scored = json.loads(printed)
            lines = {x["step"]: x for x in samples.logged(self.home / "run", "validation")}
            assert scored["loss"] == pytest.approx(lines[scored["step"]]["loss"])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.long
def test_nothing_of_the_users_changes_and_the_runs_files_agree(tmp_path, capsys, seed):
    rng = random.Random(seed)
    project = Project(tmp_path, rng, capsys)
    actions = ["train", "change_and_train", "change_and_train", "save_a_file"] * 2
    actions += ["move_data", "move_run_and_back", "export", "predict", "report", "check_the_score"]
    for name in ["train", *rng.choices(actions, k=30)]:
        getattr(project, name)()
        project.check()
    assert len(project.rates) > 4  # The sequence was not all refusals.
