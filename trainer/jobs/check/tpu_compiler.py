"""Compiles StableHLO for one chip with the real TPU compiler, and prints the bytes that it needs.

    python tpu_compiler.py TOPOLOGY ACCELERATOR < STEP.mlir

It needs `jax[tpu]`, and no TPU. It prints null if the chip is too small.
"""

import json
import math
import os
import re
import sys

import numpy as np


def main(topology: str, accelerator: str) -> None:
    # libtpu reads these as it loads. Without the first, it asks a cloud metadata server for more.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE=accelerator,
        TPU_WORKER_ID="0",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_LOG_DIR="disabled",
        JAX_PLATFORMS="cpu",
    )
    import jax
    from jax.experimental import topologies
    from jax.extend import backend
    from jax.extend.mlir import ir
    from jax.interpreters import mlir
    from jaxlib.xla_client import DeviceList

    with mlir.make_ir_context():
        module = ir.Module.parse(_upgrade_mlir(sys.stdin.read()))
    chip = topologies.get_topology_desc(topology, "tpu").devices[0]
    options = backend.get_compile_options(1, 1, np.array([[chip]]), backend=chip.client)
    try:
        program = chip.client.compile(module, DeviceList((chip,)), options)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        print("null")
        return
    memory = program.get_compiled_memory_stats()
    sizes = {
        "arguments": memory.argument_size_in_bytes,
        "new results": memory.output_size_in_bytes - memory.alias_size_in_bytes,
        "scratch": memory.temp_size_in_bytes,
        "code": memory.generated_code_size_in_bytes,
    }
    print(json.dumps(sizes))


def _upgrade_mlir(text: str) -> str:
    """Rewrites TensorFlow's MLIR so that JAX, whose MLIR is newer, can parse it.

    TensorFlow packs booleans eight to a byte. It also writes a copy op that StableHLO lacks, for
    which a conversion to the same type serves.
    """
    text = text.replace("= mhlo.copy ", "= stablehlo.convert ")
    return re.sub(r'dense<"0x(\w+)"> : tensor<([\dx]+)xi1>', _unpack_booleans, text)


def _unpack_booleans(constant: re.Match[str]) -> str:
    hex_digits, dimensions = constant.groups()
    shape = [int(size) for size in dimensions.split("x")]
    bits = np.unpackbits(np.frombuffer(bytes.fromhex(hex_digits), np.uint8), bitorder="little")
    values = bits[: math.prod(shape)].astype(bool).reshape(shape)
    return f"dense<{json.dumps(values.tolist())}> : tensor<{dimensions}xi1>"


if __name__ == "__main__":
    main(*sys.argv[1:])
