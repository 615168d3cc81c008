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
    "tflite": ["ai-edge-litert>=2.1"],
    "onnx": ["onnxruntime>=1.20", "tf2onnx>=1.17"],
    "tpu-compiler": ["jax[tpu]==0.10.2"],
    "hub": ["keras-hub>=0.32", "keras<3.16", "tokenizers<1"],
    "s3": ["boto3>=1.34"],
    "mlflow": ["mlflow-skinny>=3.1", "alembic>=1.13"],
    "cuda": [
        "nvidia-cublas-cu12==12.5.3.2",
        "nvidia-cuda-cupti-cu12==12.5.82",
        "nvidia-cuda-nvcc-cu12==12.5.82",
        "nvidia-cuda-nvrtc-cu12==12.5.82",
        "nvidia-cuda-runtime-cu12==12.5.82",
        "nvidia-cudnn-cu12==9.3.0.75",
        "nvidia-cufft-cu12==11.2.3.61",
        "nvidia-curand-cu12==10.3.6.82",
        "nvidia-cusolver-cu12==11.6.3.83",
        "nvidia-cusparse-cu12==12.5.1.3",
        "nvidia-nccl-cu12==2.25.1",
        "nvidia-nvjitlink-cu12==12.5.82",
    ],
}


def install_command(extra: str) -> str:
    """Returns a shell command that installs an extra's packages into the running Python."""
    installer = [sys.executable, "-m", "pip", "install"]
    if importlib.util.find_spec("pip") is None and shutil.which("uv"):
        installer = ["uv", "pip", "install", "--python", sys.executable]
    return shlex.join([*installer, *REQUIREMENTS[extra]])
