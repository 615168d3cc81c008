"""Optional packages, and the command that installs them.

It names the packages themselves. Lockstep is not on PyPI, and installing one of its extras would
also put `tensorflow` back over the files of `tensorflow-tpu`.
"""

import importlib.util
import shlex
import shutil
import sys

# As in pyproject.toml.
REQUIREMENTS = {
    "tflite": ["ai-edge-litert>=1.4"],
    "onnx": ["onnxruntime>=1.20", "tf2onnx>=1.17"],
    "tpu-compiler": ["jax[tpu]==0.10.2"],
}


def install_command(extra: str) -> str:
    """For the Python that is running, whichever one the shell would find."""
    installer = [sys.executable, "-m", "pip", "install"]
    if importlib.util.find_spec("pip") is None and shutil.which("uv"):
        installer = ["uv", "pip", "install", "--python", sys.executable]
    return shlex.join([*installer, *REQUIREMENTS[extra]])
