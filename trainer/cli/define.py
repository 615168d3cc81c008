"""Defines flags: one of each type, and the groups that several commands share.

Each command has a `FlagValues` of its own, so that it takes and shows only its own flags.
"""

from absl import flags as absl_flags
from absl.flags import FlagValues

from data_io.hints import COLUMN_KINDS, LAYOUTS

DATA_HELP = "A folder, file or glob of images, TFRecords, arrays, tables or annotations."


def string(
    flags: FlagValues,
    name: str,
    help_text: str,
    *,
    default: str | None = None,
    required: bool = False,
) -> None:
    absl_flags.DEFINE_string(name, default, help_text, flag_values=flags, required=required)


def repeated(flags: FlagValues, name: str, help_text: str, *, required: bool = False) -> None:
    absl_flags.DEFINE_multi_string(
        name,
        None if required else [],
        f"{help_text} May be repeated.",
        flag_values=flags,
        required=required,
    )


def comma_list(flags: FlagValues, name: str, help_text: str) -> None:
    absl_flags.DEFINE_list(name, None, help_text, flag_values=flags)


def integer(
    flags: FlagValues,
    name: str,
    help_text: str,
    *,
    default: int | None = None,
    minimum: int = 1,
    required: bool = False,
) -> None:
    absl_flags.DEFINE_integer(
        name, default, help_text, lower_bound=minimum, flag_values=flags, required=required
    )


def real(flags: FlagValues, name: str, help_text: str) -> None:
    absl_flags.DEFINE_float(name, None, help_text, flag_values=flags)


def switch(flags: FlagValues, name: str, help_text: str) -> None:
    absl_flags.DEFINE_boolean(name, False, help_text, flag_values=flags)


def checkpoint_flags(flags: FlagValues) -> None:
    """Defines the flags that choose a checkpoint of a stored run."""
    string(flags, "model_dir", "The run's folder.", required=True)
    string(flags, "checkpoint", "Which one to use: 'best', 'latest' or a step.", default="best")
    trust_flag(flags)


def trust_flag(flags: FlagValues) -> None:
    switch(flags, "trust", "Let a run or an export from elsewhere import the code that it names.")


def config_flags(flags: FlagValues) -> None:
    """Defines the flags that `from_flags.parse_config` reads."""
    repeated(flags, "gin_file", "A gin file, or the name of a recipe.")
    repeated(flags, "gin_bindings", "A setting, as in 'TRAIN_STEPS=500'.")
    string(flags, "task", "A Python file that defines a task, as FILE.py or FILE.py:Class.")


def record_fields_flag(flags: FlagValues) -> None:
    """Defines --gin_bindings for a command that has no task, and only reads data."""
    repeated(
        flags,
        "gin_bindings",
        "Names a field of TFRecords whose schema is unknown, as in \"RecordFields.image='jpg'\".",
    )


def skipping_flags(flags: FlagValues) -> None:
    switch(flags, "skip_bad", "Leave out bad examples and list them, instead of stopping.")
    integer(
        flags,
        "skip_budget",
        "How many bad examples may be skipped. By default 1% of all, and at least 10.",
        minimum=0,
    )


def layout_flags(flags: FlagValues) -> None:
    """Defines the flags that say how to read data whose format is ambiguous."""
    string(flags, "layout", f"The data's format, if that is ambiguous: {', '.join(LAYOUTS)}.")
    string(flags, "images", "The folder of the images that a table or annotations refer to.")
    repeated(
        flags,
        "column",
        f"How to read a table's column, as NAME:KIND. The kinds are {', '.join(COLUMN_KINDS)}.",
    )
    repeated(
        flags,
        "missing",
        "A value that means 'missing' in a table's column, as NAME:VALUE. With no VALUE, only an "
        "empty cell does.",
    )
    encoding_flag(flags)


def encoding_flag(flags: FlagValues) -> None:
    string(flags, "encoding", "How text files were saved, if not as UTF-8: cp1252, for example.")


def group_flag(flags: FlagValues) -> None:
    string(
        flags,
        "group",
        "A column, or a regular expression for file names. Examples with the same value of it "
        "stay in one split.",
    )


def holdout_flag(flags: FlagValues) -> None:
    real(
        flags,
        "holdout",
        "The fraction to validate on, if the data has no validation split. By default 0.1.",
    )
    string(
        flags,
        "holdout_by",
        "Which examples those are: 'random', or a column whose latest rows to take. By default "
        "Lockstep looks for groups, near-duplicates and drift over time.",
    )


def cpu_replicas_flag(flags: FlagValues) -> None:
    integer(flags, "cpu_replicas", "Split the CPU into this many replicas, and use no GPU.")


def hardware_flags(flags: FlagValues) -> None:
    cpu_replicas_flag(flags)
    string(flags, "tpu", "The TPU to use: 'local' on a TPU VM, or the name of a pod.")
