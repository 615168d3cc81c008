"""What becomes of each setting that Model Garden's trainer and reader would have used.

Those of the model, the parser, the losses and the optimizer go to Model Garden's own code.
"""

import collections
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from data_io.base.errors import UserError
from tasks.adapters.recording import explaining
from tasks.garden.experiment import flattened
from tasks.objectives import GardenAverage

_DATA = r"task\.(train|validation)_data\."
_HONOURED = (
    r"trainer\.(optimizer_config\..*|train_steps|steps_per_loop|checkpoint_interval|max_to_keep)",
    r"trainer\.(validation_interval|best_checkpoint_(eval_metric|metric_comp))",
    r"runtime\.(mixed_precision_dtype|enable_xla)",
    r"task\.train_data\.(global_batch_size|seed)",
    _DATA + "input_path",
    r"task\.train_data\.is_training",
)
# By what takes their place.
_REPLACED = {
    "STEPS_PER_LOOP": r"trainer\.(summary_interval|allow_tpu_summary|\w+_tf_(while_loop|function))",
    "scoring every example": r"trainer\.validation_steps|" + _DATA + "drop_remainder",
    "evaluation without augmentation": r"task\.validation_data\.is_training",
    "MICROBATCH_SIZE": r"task\.validation_data\.global_batch_size",
    "the run's own folder and report": r"trainer\.\w+_subdir|task\.allow_image_summary",
    "`evaluate --timeout`": r"trainer\.continuous_eval_timeout",
    "saving on SIGTERM": r"trainer\.preemption_on_demand_checkpoint",
    "stopping at a loss that is not finite": r"trainer\.(loss_upper_bound|recovery_\w+)",
    "the hardware that is found, or --tpu": (
        r"runtime\.(distribution_strategy|num_gpus|tpu|worker_hosts|task_index|all_reduce_alg"
        r"|num_packs|\w*gpu_thread_\w+|batchnorm_spatial_persistent|tpu_enable_xla_dynamic_padder)"
    ),
    "Settings.precision": r"runtime\.loss_scale",
    "SEED": _DATA + "(shuffle_buffer_size|cycle_length|block_length|deterministic|sharding|seed)",
    "InputOptions": (
        r"runtime\.dataset_num_private_threads|"
        + _DATA
        + "(cache|ram_budget|prefetch_buffer_size|autotune_algorithm)"
    ),
    "--data_service": _DATA + r"(\w*tf_data_service\w*|trainer_id)",
    "--data": _DATA + r"tfds_\w+",
}
_REFUSED = {
    "Lockstep does not split a model over devices": (
        r"runtime\.(num_cores_per_replica|default_shard_dim|use_tpu_mp_strategy)"
        r"|task\.\w+_partition_dims"
    ),
    "Lockstep's optimizer sees only summed gradients": r"task\.differential_privacy_config.*",
    "Lockstep always runs a graph": r"runtime\.run_eagerly",
    "Lockstep does not know it": r"(trainer|runtime)\..*",
}


def replaced(config: Any, reads_itself: bool) -> dict[str, list[str]]:
    """The keys that are set and not used, by what is used instead. It refuses any without one."""
    found = collections.defaultdict(list)
    for key, value, usual in _unusual(config):
        is_its_readers = reads_itself and re.match(_DATA, key) and "batch" not in key
        if is_its_readers or any(re.fullmatch(keys, key) for keys in _HONOURED):
            continue
        if by := next((x for x, keys in _REPLACED.items() if re.fullmatch(keys, key)), None):
            found[by].append(key)
        elif why := next((x for x, keys in _REFUSED.items() if re.fullmatch(keys, key)), None):
            key = key.removesuffix(key.partition("differential_privacy_config")[2])
            usual = json.dumps(usual)
            raise UserError(f"{key} is set to {value!r}, and {why}. Make it {usual} in OVERRIDES.")
    return found


def refuse_loss_bound(config: Any) -> None:
    """For a new run. Model Garden stops or goes back at that loss, and Lockstep does not."""
    for key, value, usual in _unusual(config):
        # With a negative number of trials, Model Garden ignores the bound too.
        if key == "trainer.loss_upper_bound" and config.trainer.recovery_max_trials >= 0:
            raise UserError(
                f"{key} is set to {value!r}, and Lockstep stops only at a loss that is not finite. "
                f"Make it {usual} in OVERRIDES."
            )


def _unusual(config: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each key that differs from that of an empty experiment, with both values."""
    from official.core import config_definitions

    usual = dict(flattened(config_definitions.ExperimentConfig().as_dict()))
    usual["task.validation_data.is_training"] = False
    for key, value in flattened(config.as_dict()):
        if value != usual.get(key) and (value or key in usual):
            yield key, value, usual.get(key)


def of_the_run(config: Any) -> dict[str, Any]:
    """By the names of `Settings`."""
    trainer, runtime, data = config.trainer, config.runtime, config.task.train_data
    has_gpu, has_tpu = (bool(tf.config.list_logical_devices(kind)) for kind in ("GPU", "TPU"))
    direction = "max" if trainer.best_checkpoint_metric_comp == "higher" else "min"
    monitored = trainer.best_checkpoint_eval_metric.replace("validation_loss", "loss")
    return {
        "train_steps": trainer.train_steps or None,
        "global_batch_size": data.global_batch_size or None,
        "seed": data.seed or 0,
        "steps_per_loop": trainer.steps_per_loop,
        "checkpoint_every": trainer.checkpoint_interval or None,
        "eval_every": trainer.validation_interval or None,
        "keep_checkpoints": trainer.max_to_keep,
        "monitor": f"{direction}:{monitored}" if monitored else None,
        # A CPU is many times slower in 16 bits.
        "precision": (runtime.mixed_precision_dtype or "float32") if has_gpu or has_tpu else "auto",
        "xla": runtime.enable_xla and has_gpu,
    }


def of_the_optimizer(config: Any, task: Any) -> Mapping[str, Any]:
    """By the names of `Optimization`. The trainer keeps the averages, by Model Garden's rule."""
    options = config.trainer.optimizer_config
    with explaining("Making the optimizer of trainer.optimizer_config"):
        found = {"optimizer": task.create_optimizer(options.replace(ema=None))}
    if (ema := options.ema) is not None:
        rule = ema.average_decay, ema.start_step, ema.dynamic_decay, not ema.trainable_weights_only
        found["ema_decay"] = GardenAverage(*rule)
    return found
