"""The `lockstep` command: picks a subcommand, parses its flags, and sets the exit status."""

import contextlib
import gc
import importlib
import importlib.metadata
import logging
import os
import sys
import textwrap
import time
import traceback
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NoReturn

from absl import flags as absl_flags
from absl.flags import Flag, FlagValues

from data_io.base.console import PrintableStream, say
from data_io.base.errors import UserError, suggest
from trainer.cli.commands import launched_at
from trainer.cluster import processes, signals
from trainer.errors import RunFailed, Stopped

# The modules of `trainer.cli.commands`, in the order in which help lists them.
COMMANDS = (
    "demo",
    "check",
    "train",
    "evaluate",
    "export",
    "predict",
    "report",
    "replay",
    "branch",
    "pack",
    "inspect",
    "diagnose",
    "cache",
    "recipes",
    "launch",
    "data_service",
)
# What the commands that need TensorFlow spend their first seconds importing.
_JOB_MODULES = {
    "train": "trainer.jobs.train.training",
    "check": "trainer.jobs.check.checks",
    "evaluate": "trainer.jobs.evaluate.evaluation",
    "export": "trainer.jobs.export.exporting",
    "predict": "trainer.jobs.predict.prediction_job",
    "replay": "trainer.jobs.rewind.replaying",
    "branch": "trainer.jobs.rewind.branching",
    "pack": "data_io.dataset",
    "inspect": "data_io.dataset",
}
_HELP_FLAGS = {"-h", "--help", "-help"}
_HELP_WORDS = {*_HELP_FLAGS, "help"}

# Exit statuses.
_FAILURE = 1
_USER_ERROR = 2
_INTERRUPTED = 130


def console() -> NoReturn:
    """The entry point of the `lockstep` program. It sets up the process, and ends it."""
    launched_at.set(time.monotonic())
    signals.exit_on_sigterm()
    _restart_in_utf8_mode()
    processes.exit_with_parent()
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3":
        for library in ("tensorflow", "absl", "huggingface_hub"):
            logging.getLogger(library).addFilter(lambda record: record.levelno >= logging.ERROR)
    if sys.argv[1:2] and sys.argv[1] in _JOB_MODULES and _HELP_WORDS.isdisjoint(sys.argv):
        _import_without_gc(_JOB_MODULES[sys.argv[1]])
    try:
        status = main(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # As when piped into `head`.
        status = _FAILURE
    except Exception:
        say(traceback.format_exc().rstrip())
        status = _FAILURE
    sys.stderr.flush()
    # All files are closed by now. A normal exit would wait for TensorFlow's threads, which can
    # hang on a dead peer or abort while a dataset is still calling Python.
    os._exit(status)


def _restart_in_utf8_mode() -> None:
    """Restarts Python under an ASCII locale, where it could not read or open a path like Zoë."""
    if sys.getfilesystemencoding() == "ascii" and not sys.flags.utf8_mode:
        os.environ["PYTHONUTF8"] = "1"  # For the processes that this one starts.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def _import_without_gc(module: str) -> None:
    """Spares the garbage collector from walking TensorFlow's million objects again and again."""
    gc.disable()
    importlib.import_module(module)
    gc.freeze()
    gc.set_threshold(50_000)  # Tracing makes many more, which also stay alive.
    gc.enable()


def main(arguments: Sequence[str]) -> int:
    """Runs a command line in this process, and returns its exit status.

    A user's mistake or a failure of storage is printed as one message. Other errors are raised.

    Args:
        arguments: The command and its flags, without the program's name.
    """
    try:
        return _run_command(arguments) or 0
    except UserError as error:
        return _fail(error.message, _USER_ERROR)
    except RunFailed as error:
        return _fail(error.message, _FAILURE)
    except Stopped as stopped:
        return stopped.exit_status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (PermissionError, IsADirectoryError, NotADirectoryError, FileNotFoundError) as error:
        message = f"{error.filename}: {error.strerror}. Check the path and its permissions."
        return _fail(message, _USER_ERROR)
    except RecursionError as error:
        if "decoding a JSON" not in str(error):  # Any other is a fault in code.
            raise
        message = "A JSON file of the run or the cache is nested too deeply. Restore it."
        return _fail(message, _USER_ERROR)
    except BrokenPipeError:
        raise
    except OSError as error:
        return _fail(f"{error}. What was saved before is intact.", _FAILURE)


def _fail(message: str, status: int) -> int:
    say(f"lockstep: {message}")
    return status


def _run_command(arguments: Sequence[str]) -> int | None:
    if not arguments or arguments[0] in _HELP_WORDS:
        print(_overview())
        return 0 if arguments else _USER_ERROR
    if arguments[0] == "--version":
        print(f"lockstep {importlib.metadata.version('lockstep-trainer')}")
        return 0
    name = arguments[0].replace("-", "_")
    if name not in COMMANDS:
        raise UserError(f"There is no command '{name}'. {suggest(name, COMMANDS)}")
    command = _import_command(name)
    flags = _define_flags(command)
    if _asks_for_help(arguments[1:]):
        print(_command_help(name, command, flags))
        return 0

    positional = _parse_flags(name, flags, arguments[1:])
    if positional and not hasattr(command, "ARGUMENTS"):
        raise UserError(f"Unexpected argument '{positional[0]}'. See `lockstep {name} --help`.")
    if name == "train":  # It prints no results, and hooks may draw bars and colours of their own.
        return command.run(flags, *positional)
    with contextlib.redirect_stdout(PrintableStream(sys.stdout)):
        return command.run(flags, *positional)


def _import_command(name: str) -> ModuleType:
    return importlib.import_module(f"trainer.cli.commands.{name}")


def _define_flags(command: ModuleType) -> FlagValues:
    flags = FlagValues()
    flags.set_gnu_getopt(True)
    command.define_flags(flags)
    for flag in {flags[name] for name in flags}:
        if not isinstance(flag, absl_flags.MultiFlag):
            flag.parse = _refusing_a_second_value(flag)
    return flags


def _refusing_a_second_value(flag: Flag) -> Callable[[str], None]:
    """Wraps a flag's `parse`, since absl would silently keep only the last of several values."""
    parse = flag.parse

    def parse_one_value(argument: str) -> None:
        was_present = flag.present
        earlier_value = flag.value
        parse(argument)
        if was_present and flag.value != earlier_value:
            raise UserError(
                f"--{flag.name} is given twice, as {earlier_value!r} and as {flag.value!r}, and "
                "takes one value. Drop one of them."
            )

    return parse_one_value


def _parse_flags(command_name: str, flags: FlagValues, arguments: Sequence[str]) -> list[str]:
    """Parses the arguments into `flags`, and returns those that are positional."""
    try:
        return flags([command_name, *arguments])[1:]
    except absl_flags.UnrecognizedFlagError as error:
        raise UserError(
            f"{command_name} has no flag --{error.flagname}. {suggest(error.flagname, flags)}"
        ) from error
    except absl_flags.Error as error:
        # For a missing flag, absl says "flag --x=None: Flag --x must have a value other than None."
        problem = str(error).replace("must have a value other than None", "is required")
        problem = problem.rpartition("=None: ")[2].rstrip(".")
        raise UserError(f"{problem}. See `lockstep {command_name} --help`.") from error


def _asks_for_help(arguments: Sequence[str]) -> bool:
    if "--" in arguments:  # What follows belongs to the command that `launch` runs.
        arguments = arguments[: arguments.index("--")]
    return not _HELP_FLAGS.isdisjoint(arguments)


def _overview() -> str:
    lines = ["Usage: lockstep COMMAND [FLAGS]", ""]
    for name in COMMANDS:
        summary = (_import_command(name).__doc__ or "").splitlines()[0]
        lines.append(f"  {name:<14}{summary}")
    lines += [
        "",
        "Example:",
        "  lockstep train --gin_file=classify_small.gin --data=photos --model_dir=run",
        "",
        "`lockstep COMMAND --help` shows a command's flags, and `lockstep --version` the version.",
    ]
    return "\n".join(lines)


def _command_help(name: str, command: ModuleType, flags: FlagValues) -> str:
    usage = f"Usage: lockstep {name} [FLAGS] {getattr(command, 'ARGUMENTS', '')}".rstrip()
    flag_lines = [_flag_help(flags[flag_name]) for flag_name in flags]
    return "\n".join([usage, "", command.__doc__ or "", *flag_lines])


def _flag_help(flag: Flag) -> str:
    text = flag.help.partition(";\n")[0]  # absl appends a note to repeatable flags.
    if flag.default not in (None, False, []):
        text += f" Default: {flag.default}."
    return textwrap.fill(
        text, width=100, initial_indent=f"  --{flag.name:<15} ", subsequent_indent=" " * 20
    )
