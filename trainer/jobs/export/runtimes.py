"""TFLite and ONNX: converting a function of one tensor, and running the file without TensorFlow."""

import abc
import contextlib
import importlib.util
import io
import json
import logging
import os
import tempfile
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base import extras
from data_io.base.errors import UserError
from data_io.base.parallel import core_count
from tasks.protocols import UNQUANTIZED, RunPortable

METADATA_NAME = "lockstep.json"  # Either kind of file holds its metadata under this name.
_ONNX_OPSET = 17


class Runtime(abc.ABC):
    """A file format, with its converter and its interpreter.

    Attributes:
        name: The value of `--format`, which is also the name of the extra that installs it.
        modules: The Python modules that it needs.
    """

    name: str
    modules: Sequence[str]

    def require_installed(self) -> None:
        """Raises UserError, with the command to run, if a module is missing."""
        for module in self.modules:
            if importlib.util.find_spec(module) is None:
                command = extras.install_command(self.name)
                raise UserError(f"--format={self.name} needs {module}. Run: {command}")

    @abc.abstractmethod
    def convert(
        self, function: Any, samples: Sequence[np.ndarray], metadata: Mapping[str, Any]
    ) -> bytes:
        """Returns the content of a file.

        Args:
            function: A tf.function with an input signature of one tensor.
            samples: Inputs to calibrate on. If there are any, the file is quantised to int8.
            metadata: JSON for the file to hold. It must include `classes`.
        """

    @abc.abstractmethod
    def load(self, content: bytes) -> RunPortable:
        """Returns a function that runs the file on a batch."""


class TFLite(Runtime):
    """TensorFlow Lite, run by LiteRT."""

    name = "tflite"
    modules = ("ai_edge_litert",)

    def convert(
        self, function: Any, samples: Sequence[np.ndarray], metadata: Mapping[str, Any]
    ) -> bytes:
        traced = function.get_concrete_function()
        variable_holder = tf.Module()
        variable_holder.weights = list(traced.variables)

        def new_converter() -> Any:  # A converter works only once.
            return tf.lite.TFLiteConverter.from_concrete_functions([traced], variable_holder)

        with contextlib.redirect_stdout(io.StringIO()):
            content = new_converter().convert()
            if samples:
                content = self._quantize(new_converter(), content, samples)
        # TFLite's own tools append a model's files to it as a zip, which runtimes ignore.
        file = io.BytesIO(content)
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr(zipfile.ZipInfo("labels.txt"), "\n".join(metadata["classes"]) + "\n")
            archive.writestr(zipfile.ZipInfo(METADATA_NAME), json.dumps(metadata))
        return file.getvalue()

    def _quantize(self, converter: Any, float_model: bytes, samples: Sequence[np.ndarray]) -> bytes:
        from ai_edge_litert.interpreter import Interpreter

        def batches() -> Iterable[list[np.ndarray]]:
            return ([sample] for sample in samples)

        interpreter = Interpreter(model_content=float_model)
        kept_in_floats = [
            tensor["name"]
            for subgraph in range(interpreter.num_subgraphs())  # A loop has subgraphs of its own.
            for tensor in interpreter.get_tensor_details(subgraph)
            if UNQUANTIZED in tensor["name"]
        ]
        # The outputs lose the name of their scope.
        kept_in_floats += [output["name"] for output in interpreter.get_output_details()]
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = batches
        options = tf.lite.experimental.QuantizationDebugOptions(denylisted_nodes=kept_in_floats)
        debugger = tf.lite.experimental.QuantizationDebugger(
            converter=converter, debug_dataset=batches, debug_options=options
        )
        return debugger.get_nondebug_quantized_model()

    def load(self, content: bytes) -> RunPortable:
        from ai_edge_litert.interpreter import Interpreter

        runner = Interpreter(model_content=content, num_threads=core_count()).get_signature_runner()
        (input_name,) = runner.get_input_details()
        return lambda batch: runner(**{input_name: batch})


class Onnx(Runtime):
    """ONNX, converted by tf2onnx and run by onnxruntime."""

    name = "onnx"
    modules = ("tf2onnx", "onnxruntime")

    def convert(
        self, function: Any, samples: Sequence[np.ndarray], metadata: Mapping[str, Any]
    ) -> bytes:
        import onnx
        import tf2onnx

        logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
        signature = function.input_signature
        model, _ = tf2onnx.convert.from_function(function, signature, opset=_ONNX_OPSET)
        if samples:
            model = self._quantize(model, samples)
        properties = {
            "classes": json.dumps(metadata["classes"]),
            METADATA_NAME: json.dumps(metadata),
        }
        onnx.helper.set_model_props(model, properties)
        return model.SerializeToString()

    def _quantize(self, model: Any, samples: Sequence[np.ndarray]) -> Any:
        import onnx
        from onnxruntime import quantization

        batches = ({model.graph.input[0].name: sample} for sample in samples)

        class SampleReader(quantization.CalibrationDataReader):
            def get_next(self) -> dict[str, np.ndarray] | None:
                return next(batches, None)

        kept_in_floats = [node.name for node in model.graph.node if UNQUANTIZED in node.name]
        with tempfile.TemporaryDirectory() as folder:
            float_path = os.path.join(folder, "float.onnx")
            int8_path = os.path.join(folder, "int8.onnx")
            onnx.save(model, float_path)
            quantization.quantize_static(
                float_path,
                int8_path,
                SampleReader(),
                per_channel=True,
                reduce_range=True,  # Otherwise sums saturate on x86 processors without VNNI.
                activation_type=quantization.QuantType.QUInt8,
                op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool", "Pad"],
                nodes_to_exclude=kept_in_floats,
            )
            return onnx.load(int8_path)

    def load(self, content: bytes) -> RunPortable:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        input_name = session.get_inputs()[0].name
        output_names = [output.name for output in session.get_outputs()]

        def run(batch: np.ndarray) -> dict[str, np.ndarray]:
            outputs = session.run(output_names, {input_name: batch})
            return dict(zip(output_names, outputs, strict=True))

        return run


RUNTIMES: Mapping[str, Runtime] = {"tflite": TFLite(), "onnx": Onnx()}
