"""Do one step of a run again on this machine, and show what happened in it.

It lists each example's loss, the worst first, and the gradient's norm by layer. If either is not
finite, it names the op at which that began. It writes nothing to the run.

Example:
  lockstep replay --model_dir=run --step=120
"""

import dataclasses
import json
from typing import TYPE_CHECKING, Any

from absl.flags import FlagValues

from trainer.cli import define, from_flags

if TYPE_CHECKING:
    from trainer.jobs.rewind.replaying import Replay

_ROWS_SHOWN = 10


def define_flags(flags: FlagValues) -> None:
    define.string(flags, "model_dir", "The run's folder.", required=True)
    define.integer(flags, "step", "The step to do again. The first is 1.", required=True)
    define.string(flags, "data", "The run's data, if it has moved.")
    define.switch(flags, "eager", "Also run it without a graph, so that breakpoint() stops in it.")
    define.switch(flags, "json", "Print JSON, with every example and layer.")
    define.trust_flag(flags)


def run(flags: FlagValues) -> None:
    from trainer.jobs.rewind import replaying
    from trainer.metric_values import to_strict_json
    from trainer.store import record

    folder = record.resolve_model_dir(flags.model_dir)
    from_flags.fix_threads_as_the_run_did(folder)
    config = from_flags.stored_config(flags, folder)
    result = replaying.replay(
        config.task(),
        folder,
        flags.step,
        data=flags.data,
        settings=config.settings(),
        eager=flags.eager,
    )
    print(json.dumps(to_strict_json(dataclasses.asdict(result))) if flags.json else _format(result))


def _format(result: "Replay") -> str:
    from tabulate import tabulate

    paragraphs = [
        f"step {result.step:,}: loss {result.loss:.4g}, gradient norm {result.gradient_norm:.4g}"
    ]
    if result.first_nonfinite_op:
        paragraphs.append(result.first_nonfinite_op)

    terms = list(result.examples[0].terms)
    shown_terms = terms if len(terms) > 1 else []
    examples = [
        [each.name, each.index, each.loss, *(each.terms[name] for name in shown_terms)]
        for each in result.examples
    ]
    tables: list[tuple[list[str], list[Any]]] = [
        (["example", "index", "loss", *shown_terms], examples),
        (["layer", "gradient norm"], list(map(list, result.gradient_norm_by_layer.items()))),
    ]
    for header, rows in tables:
        text = tabulate(
            rows[:_ROWS_SHOWN], header, floatfmt=".4g", missingval="-", disable_numparse=[0]
        )
        if len(rows) > _ROWS_SHOWN:
            text += f"\n... and {len(rows) - _ROWS_SHOWN:,} more, which --json lists"
        paragraphs.append(text)
    return "\n\n".join(paragraphs)
