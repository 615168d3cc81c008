"""Fuzzes the native kernel under AddressSanitizer and UBSan, from generated images.

python -m tests.fuzzing.run SECONDS
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests import pictures

NATIVE = Path(__file__).parents[2] / "data_io/images/native"
CHOICE_BYTES = 12


def fuzz(folder, seconds):
    """Builds and runs the fuzzer. An input that fails is left in the current folder."""
    rng = np.random.default_rng(0)
    corpus = folder / "corpus"
    corpus.mkdir()
    for index in range(300):
        content = pictures.random_file(rng, longest=72, kinds=("JPEG",) * 7 + ("BMP",))
        (corpus / str(index)).write_bytes(content + rng.bytes(CHOICE_BYTES))
    sources = [Path(__file__).with_name("target.c"), *set(NATIVE.glob("*.c")) - {NATIVE / "ops.c"}]
    checks = "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"
    flags = "-g", "-O2", "-ffp-contract=off", *checks, f"-I{NATIVE}", "-o", folder / "target"
    subprocess.run(["clang", *flags, *sources, "-ljpeg", "-lm"], check=True)
    limits = f"-max_total_time={seconds}", "-max_len=8192", "-timeout=10", "-print_final_stats=1"
    return subprocess.run([folder / "target", corpus, *limits]).returncode


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(fuzz(Path(scratch), int(sys.argv[1])))
