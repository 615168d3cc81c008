"""Runs an experiment under Model Garden's own trainer, in a process without Lockstep.

For each line on standard input it takes one turn, and prints its examples per second.
"""

import json
import sys

from official import vision  # noqa: F401  # Registers the experiments.
from official.core import base_trainer, exp_factory, task_factory

from benchmarks.turns import trainer_contender

if __name__ == "__main__":
    experiment, overrides, steps = sys.argv[1:]
    config = exp_factory.get_exp_config(experiment)
    config.override(json.loads(overrides))
    task = task_factory.get_task(config.task)
    optimizer = task.create_optimizer(config.trainer.optimizer_config, config.runtime)
    trainer = base_trainer.Trainer(config, task, task.build_model(), optimizer, evaluate=False)
    batch_size = config.task.train_data.global_batch_size
    take_turn = trainer_contender(trainer, int(steps), batch_size, warmup=1)
    print("ready", flush=True)
    for _ in sys.stdin:
        print(take_turn(), flush=True)
