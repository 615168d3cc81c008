"""Write a model that holds its own preprocessing and class names.

Examples:
  lockstep export --model_dir=run --output=model
  lockstep export --model_dir=run --output=model.onnx --format=onnx --int8 --recall=0.95
"""

from absl import flags

from trainer.cli.commands import shared

_PASSED_ON = ("checkpoint", "format", "int8", "max_drop", "recall", "normal_class", "data")


def define_flags(values: shared.Values) -> None:
    shared.define_run(values)
    shared.text(
        values, "output", "The folder to write, or for TFLite and ONNX the file.", required=True
    )
    help_text = "savedmodel, tflite, onnx, or checkpoint for the weights as Model Garden has them."
    shared.text(values, "format", f"{help_text} By default, by --output's extension.")
    shared.switch(values, "int8", "Quantize a TFLite or ONNX file, calibrated on training data.")
    help_text = "How far below the checkpoint such a file may score. By default 0.02."
    flags.DEFINE_float("max_drop", None, help_text, flag_values=values)
    help_text = "Add an alarm that finds this share of validation's defects, as in 0.95."
    flags.DEFINE_float("recall", None, help_text, flag_values=values)
    shared.text(values, "normal_class", "The class that needs no alarm. By default the commonest.")
    shared.text(values, "data", "Check the file and choose the alarm on this, not on validation.")


def run(values: shared.Values) -> None:
    from trainer.cli import config
    from trainer.jobs.export import exporting
    from trainer.store import record

    task = config.load(record.run_folder(values.model_dir), values.trust).task()
    given = {name: values[name].value for name in _PASSED_ON if values[name].value is not None}
    step = exporting.export(task, values.model_dir, values.output, **given)
    print(f"Exported step {step:,} to {values.output}")
