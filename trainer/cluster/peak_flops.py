"""The peak arithmetic rates of accelerators, as their makers state them for dense products."""

import os
import re

import tensorflow as tf

from trainer.cluster.coordination import Cluster

# By a pattern of the device's name: TFLOP/s in float32, which is TF32 from Ampere on, and in 16
# bits. A TPU shortens float32 products to bfloat16. Before v4, its replica is half of a chip.
_TERAFLOPS = {
    r"V100-SXM": (15.7, 125),
    r"\bT4\b": (8.1, 65),
    r"\bA100\b": (156, 312),
    r"\bL4\b": (60, 121),
    r"\bH100 80GB HBM3|\bH200$": (494, 989),
    r"^v2-": (22.5, 22.5),
    r"^v3-": (61.5, 61.5),
    r"^v4-": (275, 275),
    r"^v5litepod-": (197, 197),
    r"^v5p-": (459, 459),
    r"^v6e-": (918, 918),
}


def peak_flops_per_second(cluster: Cluster, precision: str) -> float | None:
    """That of all replicas together, or None for a CPU or for a device that is not known."""
    for pattern, (in_float32, in_16_bits) in _TERAFLOPS.items():
        if re.search(pattern, _device_name(cluster)):
            return 1e12 * cluster.replicas * (in_float32 if precision == "float32" else in_16_bits)
    return None


def _device_name(cluster: Cluster) -> str:
    if cluster.device == "TPU":
        return os.environ.get("TPU_ACCELERATOR_TYPE", "")
    gpus = tf.config.get_visible_devices("GPU") if cluster.device == "GPU" else []
    return tf.config.experimental.get_device_details(gpus[0]).get("device_name", "") if gpus else ""
