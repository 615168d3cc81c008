"""Runs a `lockstep` command, and prints how long each training loop and each pause took."""

import json
import os
import sys
import time

from trainer.cli.main import main
from trainer.engine.runners import Trainer

_loop_starts = []
_loop_ends = []
_train = Trainer.train


def _timed_train(self: Trainer, steps: object) -> object:
    _loop_starts.append(time.monotonic())
    metrics = _train(self, steps)
    _loop_ends.append(time.monotonic())
    return metrics


if __name__ == "__main__":
    Trainer.train = _timed_train
    status = main(sys.argv[1:])
    loops = [end - start for start, end in zip(_loop_starts, _loop_ends, strict=True)]
    pauses = [start - end for end, start in zip(_loop_ends[:-1], _loop_starts[1:], strict=True)]
    print(json.dumps({"loops": loops, "pauses": pauses}), flush=True)
    os._exit(status)
