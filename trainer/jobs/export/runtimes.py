"""TFLite and ONNX: converting a function of pixels, and running the result without TensorFlow."""

import abc
import contextlib
import importlib.util
import io
import json
import logging
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.parallel import core_count
from tasks.protocols import UNQUANTIZED
from trainer.jobs import extras

INPUT, FACTS = "pixels", "lockstep.json"
Run = Callable[[np.ndarray], Mapping[str, np.ndarray]]
Facts = Mapping[str, Any]


class Runtime(abc.ABC):
    name: str  # Also that of the extra which installs it.
    modules: Sequence[str]

    def require_installed(self) -> None:
        for module in self.modules:
            if importlib.util.find_spec(module) is None:
                command = extras.install_command(self.name)
                raise UserError(f"--format={self.name} needs {module}. Run: {command}")

    @abc.abstractmethod
    def convert(self, function: Any, samples: Sequence[np.ndarray], facts: Facts) -> bytes:
        """Of a tf.function with a signature. With `samples` to calibrate on, in int8."""

    @abc.abstractmethod
    def load(self, content: bytes) -> Run: ...


class TFLite(Runtime):
    name, modules = "tflite", ("ai_edge_litert",)

    def convert(self, function: Any, samples: Sequence[np.ndarray], facts: Facts) -> bytes:
        traced = function.get_concrete_function()
        (holder := tf.Module()).weights = list(traced.variables)

        def converter() -> Any:  # Each works only once.
            return tf.lite.TFLiteConverter.from_concrete_functions([traced], holder)

        with contextlib.redirect_stdout(io.StringIO()):
            content = converter().convert()
            content = self._in_int8(converter(), content, samples) if samples else content
        # TFLite's own tools put a model's files in a zip at its end, which runtimes pass over.
        with zipfile.ZipFile(file := io.BytesIO(content), "a") as archive:
            archive.writestr(zipfile.ZipInfo("labels.txt"), "\n".join(facts["classes"]) + "\n")
            archive.writestr(zipfile.ZipInfo(FACTS), json.dumps(facts))
        return file.getvalue()

    def _in_int8(self, converter: Any, in_floats: bytes, samples: Sequence[np.ndarray]) -> bytes:
        from ai_edge_litert.interpreter import Interpreter

        def batches() -> Iterable[list[np.ndarray]]:
            return ([pixels] for pixels in samples)

        model = Interpreter(model_content=in_floats)
        # A loop has graphs of its own.
        graphs = map(model.get_tensor_details, range(model.num_subgraphs()))
        floats = [x["name"] for graph in graphs for x in graph if UNQUANTIZED in x["name"]]
        floats += [x["name"] for x in model.get_output_details()]  # These lose their scope's name.
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = batches
        options = tf.lite.experimental.QuantizationDebugOptions(denylisted_nodes=floats)
        chooser = tf.lite.experimental.QuantizationDebugger(
            converter=converter, debug_dataset=batches, debug_options=options
        )
        return chooser.get_nondebug_quantized_model()

    def load(self, content: bytes) -> Run:
        from ai_edge_litert.interpreter import Interpreter

        run = Interpreter(model_content=content, num_threads=core_count()).get_signature_runner()
        return lambda pixels: run(**{INPUT: pixels})


class Onnx(Runtime):
    name, modules = "onnx", ("tf2onnx", "onnxruntime")

    def convert(self, function: Any, samples: Sequence[np.ndarray], facts: Facts) -> bytes:
        import onnx
        import tf2onnx

        logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
        model, _ = tf2onnx.convert.from_function(function, function.input_signature, opset=17)
        model = self._in_int8(model, samples) if samples else model
        texts = {"classes": json.dumps(facts["classes"]), FACTS: json.dumps(facts)}
        onnx.helper.set_model_props(model, texts)
        return model.SerializeToString()

    def _in_int8(self, model: Any, samples: Sequence[np.ndarray]) -> Any:
        import onnx
        from onnxruntime import quantization

        batches = ({INPUT: pixels} for pixels in samples)

        class Reader(quantization.CalibrationDataReader):
            def get_next(self) -> dict[str, np.ndarray] | None:
                return next(batches, None)

        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, path := os.path.join(folder, "float.onnx"))
            quantization.quantize_static(
                path,
                result := os.path.join(folder, "int8.onnx"),
                Reader(),
                per_channel=True,
                reduce_range=True,  # Or sums saturate on x86 processors without VNNI.
                activation_type=quantization.QuantType.QUInt8,
                op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool", "Pad"],
                nodes_to_exclude=[x.name for x in model.graph.node if UNQUANTIZED in x.name],
            )
            return onnx.load(result)

    def load(self, content: bytes) -> Run:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return lambda pixels: dict(zip(names, session.run(names, {INPUT: pixels}), strict=True))


RUNTIMES: Mapping[str, Runtime] = {"tflite": TFLite(), "onnx": Onnx()}
