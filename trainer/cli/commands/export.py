"""Write a model that holds its own preprocessing and class names.

Examples:
  lockstep export --model_dir=run --output=model
  lockstep export --model_dir=run --output=model.onnx --format=onnx --int8 --recall=0.95
"""

from absl.flags import FlagValues

from trainer.cli import define, from_flags

# Each of these flags is the argument of `trainer.export` that has the same name.
_OPTIONS = ("checkpoint", "format", "int8", "max_drop", "recall", "normal_class", "data")


def define_flags(flags: FlagValues) -> None:
    define.checkpoint_flags(flags)
    define.string(
        flags, "output", "The folder to write, or for TFLite and ONNX the file.", required=True
    )
    define.string(
        flags,
        "format",
        "savedmodel, tflite, onnx, or checkpoint for the weights as Model Garden has them. "
        "By default, the extension of --output decides.",
    )
    define.switch(flags, "int8", "Quantize a TFLite or ONNX file, calibrated on training data.")
    define.real(
        flags,
        "max_drop",
        "How far below the checkpoint a TFLite or ONNX file may score. By default 0.02.",
    )
    define.real(
        flags,
        "recall",
        "Add an alarm that finds this fraction of the defects in validation, as in 0.95.",
    )
    define.string(flags, "normal_class", "The class that needs no alarm. By default the commonest.")
    define.string(
        flags, "data", "Check the file and choose the alarm on this data, instead of on validation."
    )


def run(flags: FlagValues) -> None:
    from trainer.jobs.export import exporting
    from trainer.store import record

    task = from_flags.stored_config(flags, record.resolve_model_dir(flags.model_dir)).task()
    options = {name: flags[name].value for name in _OPTIONS if flags[name].value is not None}
    step = exporting.export(task, flags.model_dir, flags.output, **options)
    print(f"Exported step {step:,} to {flags.output}")
