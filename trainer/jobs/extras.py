"""Optional packages, and the command that installs them.

The command names the packages and not the extra. Lockstep is not on PyPI, and installing an extra
would also put `tensorflow` back over the files of `tensorflow-tpu`.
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
    """Returns a shell command that installs an extra's packages into the running Python."""
    installer = [sys.executable, "-m", "pip", "install"]
    if importlib.util.find_spec("pip") is None and shutil.which("uv"):
        installer = ["uv", "pip", "install", "--python", sys.executable]
    return shlex.join([*installer, *REQUIREMENTS[extra]])
