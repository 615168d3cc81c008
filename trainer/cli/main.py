"""The `lockstep` command: picks a subcommand, parses its flags, and sets the exit status."""

import contextlib
import gc
import importlib
import logging
import os
import sys
import textwrap
import traceback
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NoReturn

from absl import flags

from data_io.base.console import PrintableStream, say
from data_io.base.errors import UserError, suggest
from trainer.cluster import processes
from trainer.errors import RunFailed, Stopped

COMMANDS = (
    "demo",
    "check",
    "train",
    "evaluate",
    "export",
    "predict",
    "report",
    "pack",
    "inspect",
    "diagnose",
    "cache",
    "recipes",
    "launch",
    "data_service",
)
_HELP = ("-h", "--help", "-help", "help")


def console() -> NoReturn:
    _restart_in_utf8_mode()
    processes.exit_with_parent()
    for library in ("tensorflow", "absl", "huggingface_hub"):
        if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3":
            logging.getLogger(library).addFilter(lambda record: record.levelno >= logging.ERROR)
    if sys.argv[1:2] == ["train"] and not set(sys.argv) & set(_HELP):
        _import_quickly("trainer.jobs.train.training")
    try:
        status = main(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # As when piped into `head`.
        status = 1
    except Exception:
        say(traceback.format_exc().rstrip())
        status = 1
    sys.stderr.flush()
    # All files are closed by now. A normal exit would wait for TensorFlow's threads, which can
    # hang on a dead peer or abort while a dataset is still calling Python.
    os._exit(status)


def _restart_in_utf8_mode() -> None:
    """Under an ASCII locale, Python can neither read nor open a path or an argument like Zoë."""
    if sys.getfilesystemencoding() == "ascii" and not sys.flags.utf8_mode:
        os.environ["PYTHONUTF8"] = "1"  # For the processes that this one starts.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def _import_quickly(module: str) -> None:
    """Python's collector would walk TensorFlow's million lasting objects again and again."""
    gc.disable()
    importlib.import_module(module)
    gc.freeze()
    gc.enable()


def main(arguments: Sequence[str]) -> int:
    try:
        return _dispatch(list(arguments)) or 0
    except UserError as error:
        return _fail(error.message, 2)
    except RunFailed as error:
        return _fail(error.message, 1)
    except Stopped as stopped:
        return stopped.exit_status
    except KeyboardInterrupt:
        return 130
    except (PermissionError, IsADirectoryError, NotADirectoryError, FileNotFoundError) as error:
        return _fail(f"{error.filename}: {error.strerror}. Check the path and its permissions.", 2)
    except RecursionError as error:
        if "decoding a JSON" not in str(error):  # Any other is a fault in code.
            raise
        return _fail("A JSON file of the run or the cache is nested too deeply. Restore it.", 2)
    except BrokenPipeError:
        raise
    except OSError as error:
        return _fail(f"{error}. What was saved before is intact.", 1)


def _fail(message: str, status: int) -> int:
    say(f"lockstep: {message}")
    return status


def _dispatch(arguments: list[str]) -> int | None:
    if not arguments or arguments[0] in _HELP:
        print(_overview())
        return 0 if arguments else 2
    name, *rest = arguments
    name = name.replace("-", "_")
    if name not in COMMANDS:
        raise UserError(f"There is no command '{name}'. {suggest(name, COMMANDS)}")
    command = _module(name)
    values = flags.FlagValues()
    values.set_gnu_getopt(True)
    command.define_flags(values)
    _refuse_second_values(values)
    own = rest[: rest.index("--")] if "--" in rest else rest
    if set(own) & set(_HELP[:3]):
        print(_command_help(name, command, values))
        return 0
    try:
        extra = values([name, *rest])[1:]
    except flags.UnrecognizedFlagError as error:
        raise UserError(
            f"{name} has no flag --{error.flagname}. {suggest(error.flagname, values)}"
        ) from error
    except flags.Error as error:
        problem = str(error).replace("must have a value other than None", "is required")
        raise UserError(
            f"{problem.rpartition('=None: ')[2].rstrip('.')}. See `lockstep {name} --help`."
        ) from error
    if extra and not hasattr(command, "ARGUMENTS"):
        raise UserError(f"Unexpected argument '{extra[0]}'. See `lockstep {name} --help`.")
    if name == "train":  # It prints no results, and hooks may draw bars and colours of their own.
        return command.run(values, *extra)
    with contextlib.redirect_stdout(PrintableStream(sys.stdout)):
        return command.run(values, *extra)


def _refuse_second_values(values: flags.FlagValues) -> None:
    """Of a flag that takes one value and is given several, absl would keep only the last."""
    for flag in {values[name] for name in values}:
        if not isinstance(flag, flags.MultiFlag):
            flag.parse = _parser_of_one_value(flag)


def _parser_of_one_value(flag: flags.Flag) -> Callable[[str], None]:
    parse = flag.parse

    def parse_one_value(argument: str) -> None:
        was_given, earlier = flag.present, flag.value
        parse(argument)
        if was_given and flag.value != earlier:
            raise UserError(
                f"--{flag.name} is given twice, as {earlier!r} and as {flag.value!r}, and takes "
                "one value. Drop one of them."
            )

    return parse_one_value


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"trainer.cli.commands.{name}")


def _overview() -> str:
    lines = [f"  {name:<14}{(_module(name).__doc__ or '').splitlines()[0]}" for name in COMMANDS]
    return "\n".join(
        [
            "Usage: lockstep COMMAND [FLAGS]\n",
            *lines,
            "\nExample:",
            "  lockstep train --gin_file=classify_small.gin --data=photos --model_dir=run",
            "\n`lockstep COMMAND --help` shows a command's flags.",
        ]
    )


def _command_help(name: str, command: ModuleType, values: flags.FlagValues) -> str:
    lines = [
        f"Usage: lockstep {name} [FLAGS] {getattr(command, 'ARGUMENTS', '')}".rstrip(),
        "",
        command.__doc__ or "",
    ]
    for flag in (values[key] for key in values):
        text = flag.help.partition(";\n")[0]  # absl appends a note to repeatable flags.
        default = "" if flag.default in (None, False, []) else f" Default: {flag.default}."
        lines.append(
            textwrap.fill(
                text + default,
                100,
                initial_indent=f"  --{flag.name:<16}",
                subsequent_indent=" " * 20,
            )
        )
    return "\n".join(lines)
