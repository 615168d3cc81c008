"""One thin module for each command. Its docstring is the command's help.

Each has `define_flags(flags)`, and `run(flags)`, which may return an exit status. A command that
takes positional arguments describes them in `ARGUMENTS`, and its `run` gets them too.

They import TensorFlow, and so anything in `tasks`, only within functions, so that help is instant.
"""

import contextvars

# When the `lockstep` program began, by `time.monotonic`. It is unset if other code calls `main`.
launched_at = contextvars.ContextVar[float]("launched_at")
