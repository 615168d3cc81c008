"""Runs `lockstep`, of whichever tree is on the path. Prints its loops' seconds, and their gaps'."""

import json
import os
import sys
import time

import trainer  # noqa: F401
from trainer.cli.main import main
from trainer.engine.runners import Trainer

starts, ends, train = [], [], Trainer.train


def timed(self: Trainer, steps: object) -> object:
    starts.append(time.monotonic())
    figures = train(self, steps)
    ends.append(time.monotonic())
    return figures


Trainer.train = timed
status = main(sys.argv[1:])
gaps = [start - end for end, start in zip(ends, starts[1:], strict=False)]
print(
    json.dumps([gaps, [end - start for start, end in zip(starts, ends, strict=True)]]), flush=True
)
os._exit(status)
