"""Translates the settings that Model Garden's trainer and reader would have used.

Each is honoured, replaced by something of Lockstep's, or refused. The settings of the model, the
parser, the losses and the optimizer go to Model Garden's own code.
"""

import collections
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from data_io.base.errors import UserError
from tasks.adapters.errors import as_user_error
from tasks.garden.averaging import GardenAverage
from tasks.garden.experiment import flatten

# These patterns match dotted keys of the config.
_DATA = r"task\.(train|validation)_data\."
_HONOURED = (
    r"trainer\.(optimizer_config\..*|train_steps|steps_per_loop|checkpoint_interval|max_to_keep)",
    r"trainer\.(validation_interval|best_checkpoint_(eval_metric|metric_comp))",
    r"runtime\.(mixed_precision_dtype|enable_xla)",
    r"task\.train_data\.(global_batch_size|seed)",
    _DATA + "input_path",
    r"task\.train_data\.is_training",
)
# By what takes the settings' place.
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
# By the reason. The last entry catches all other settings of the trainer and the runtime.
_REFUSED = {
    "Lockstep does not split a model over devices": (
        r"runtime\.(num_cores_per_replica|default_shard_dim|use_tpu_mp_strategy)"
        r"|task\.\w+_partition_dims"
    ),
    "Lockstep's optimizer sees only summed gradients": r"task\.differential_privacy_config.*",
    "Lockstep always runs a graph": r"runtime\.run_eagerly",
    "Lockstep does not know it": r"(trainer|runtime)\..*",
}


class _ChangedSetting(NamedTuple):
    key: str
    value: Any
    default: Any


def replaced_settings(config: Any, *, reads_own_data: bool) -> dict[str, list[str]]:
    """Returns the keys that are set but not used, by what Lockstep uses in their place.

    Args:
        config: The ExperimentConfig.
        reads_own_data: Whether Model Garden's reader runs, and so uses its own settings.

    Raises:
        UserError: If a setting can be neither honoured nor replaced.
    """
    replaced = collections.defaultdict(list)
    for key, value, default in _changed_settings(config):
        is_used_by_reader = reads_own_data and re.match(_DATA, key) and "batch" not in key
        if is_used_by_reader or any(re.fullmatch(pattern, key) for pattern in _HONOURED):
            continue
        if replacement := _first_match(_REPLACED, key):
            replaced[replacement].append(key)
        elif reason := _first_match(_REFUSED, key):
            # Differential privacy is turned off as a whole, and not key by key.
            key = re.sub(r"(differential_privacy_config).*", r"\1", key)
            raise UserError(
                f"{key} is set to {value!r}, and {reason}. "
                f"Make it {json.dumps(default)} in OVERRIDES."
            )
    return replaced


def _first_match(patterns: Mapping[str, str], key: str) -> str | None:
    """Returns the label of the first pattern that matches a key."""
    return next((label for label, pattern in patterns.items() if re.fullmatch(pattern, key)), None)


def refuse_loss_bound(config: Any) -> None:
    """Refuses a new run with a `loss_upper_bound`, at which Model Garden would stop or go back."""
    for key, value, default in _changed_settings(config):
        # With a negative number of trials, Model Garden ignores the bound too.
        if key == "trainer.loss_upper_bound" and config.trainer.recovery_max_trials >= 0:
            raise UserError(
                f"{key} is set to {value!r}, and Lockstep stops only at a loss that is not finite. "
                f"Make it {default} in OVERRIDES."
            )


def _changed_settings(config: Any) -> Iterator[_ChangedSetting]:
    """Yields each setting that differs from that of an empty experiment."""
    from official.core import config_definitions

    defaults = dict(flatten(config_definitions.ExperimentConfig().as_dict()))
    defaults["task.validation_data.is_training"] = False
    for key, value in flatten(config.as_dict()):
        if value != defaults.get(key) and (value or key in defaults):
            yield _ChangedSetting(key, value, defaults.get(key))


def run_settings(config: Any) -> dict[str, Any]:
    """Returns the experiment's values for fields of `Settings`."""
    trainer = config.trainer
    train_data = config.task.train_data
    has_gpu = bool(tf.config.list_logical_devices("GPU"))
    has_tpu = bool(tf.config.list_logical_devices("TPU"))
    precision = "auto"  # A CPU is many times slower in 16 bits.
    if has_gpu or has_tpu:
        precision = config.runtime.mixed_precision_dtype or "float32"
    direction = "max" if trainer.best_checkpoint_metric_comp == "higher" else "min"
    best_metric = trainer.best_checkpoint_eval_metric.replace("validation_loss", "loss")
    return {
        "train_steps": trainer.train_steps or None,
        "global_batch_size": train_data.global_batch_size or None,
        "seed": train_data.seed or 0,
        "steps_per_loop": trainer.steps_per_loop,
        "checkpoint_every": trainer.checkpoint_interval or None,
        "eval_every": trainer.validation_interval or None,
        "keep_checkpoints": trainer.max_to_keep,
        "monitor": f"{direction}:{best_metric}" if best_metric else None,
        "precision": precision,
        "xla": config.runtime.enable_xla and has_gpu,
    }


def optimization_settings(config: Any, task: Any) -> Mapping[str, Any]:
    """Returns the experiment's values for fields of `Optimization`.

    The optimizer is made without its moving average, which the trainer keeps by the same rule.
    """
    options = config.trainer.optimizer_config
    with as_user_error("Making the optimizer of trainer.optimizer_config"):
        fields = {"optimizer": task.create_optimizer(options.replace(ema=None))}
    ema = options.ema
    if ema is not None:
        rule = ema.average_decay, ema.start_step, ema.dynamic_decay, not ema.trainable_weights_only
        fields["ema_decay"] = GardenAverage(*rule)
    return fields
