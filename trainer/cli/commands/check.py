"""Rehearse a job on this machine, before renting hardware for it.

Example:
  lockstep check --gin_file=classify_small.gin --data=photos --tpu_type=v5e
"""

import dataclasses
import json
import textwrap
from typing import TYPE_CHECKING

from data_io.base.errors import UserError
from trainer.cli.commands import shared

if TYPE_CHECKING:
    from trainer.jobs.check.checks import Check

_MARKS = {True: "ok", False: "FAILED", None: "not run"}


def define_flags(values: shared.Values) -> None:
    shared.define_config(values)
    shared.text(values, "data", shared.DATA_HELP)
    shared.text(values, "tpu_type", "Also compile for this chip. So far only v5e.")
    shared.switch(values, "json", "Print JSON.")
    shared.define_holdout(values)
    shared.define_skipping(values)
    shared.define_layout(values)
    shared.define_group(values)


def run(values: shared.Values) -> None:
    from trainer.cluster.strategy import Hardware, connect
    from trainer.jobs.check.checks import check

    def show(name: str, one: "Check") -> None:
        if not values.json:
            start = f"{_MARKS[one.ok]:<9}{name:<14}"
            print(textwrap.fill(start + one.detail, 100, subsequent_indent=" " * 23), flush=True)

    connect(Hardware(cpu_replicas=2))  # Before the user's modules can run an op.
    config = shared.config(values)
    settings = shared.settings(values, config)
    found = check(config.task, values.data, settings, tpu_type=values.tpu_type, on_check=show)
    if values.json:
        print(json.dumps({"ok": found.ok, **dataclasses.asdict(found)}))
    if failed := [name for name, one in found.checks.items() if one.ok is False]:
        raise UserError(f"These checks failed: {', '.join(failed)}.")
