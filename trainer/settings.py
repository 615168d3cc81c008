"""Everything that can be set about a run, other than its task and its hardware."""

import contextlib
import dataclasses
import functools
import inspect
import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from data_io.base.errors import UserError, abridged
from data_io.base.typed import (
    Amount,
    Bytes,
    Count,
    Fraction,
    Having,
    Range,
    Share,
    Whole,
    check_fields,
    unchecked,
)
from data_io.dataset import DataOptions
from data_io.order import RUN_BYTES
from data_io.sources.source import InputOptions
from data_io.sources.tfrecord.schemas import RecordFields
from tasks.objectives import GardenAverage
from trainer.monitor import Monitor

Optimizer = Annotated[Any, Having("apply_gradients", "an optimizer")]
Average = Annotated[GardenAverage, Having("kept", "a GardenAverage")]
T = TypeVar("T")
OfStep = Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class Group:
    """Variables that are updated in a way of their own."""

    variables: str = ""  # A regular expression that is found in their names.
    rate: Amount = 1.0  # As a multiple of the optimizer's.
    weight_decay: Amount | None = None  # Of all of them, in place of the usual.
    frozen: bool = False
    until: Amount | None = None  # When it ends. Below 1, a share of the run. Otherwise steps.

    def __post_init__(self) -> None:
        check_fields(self)
        try:
            re.compile(self.variables)
        except re.error as error:
            raise UserError(
                f"The group '{self.variables}' is no regular expression ({error}). Write a part "
                "of the variables' names, as in 'encoder' or 'bias|gamma'."
            ) from error


def _noting_arguments(kind: type[T]) -> type[T]:
    """Lets `__post_init__` tell a default from an argument that equals it."""
    initialize = kind.__init__

    @functools.wraps(initialize)
    def noting(self: T, *args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(initialize).bind(self, *args, **kwargs)
        vars(self)["_arguments"] = set(bound.arguments)
        initialize(self, *args, **kwargs)

    kind.__init__ = noting  # type: ignore[assignment,method-assign]
    return kind


@_noting_arguments
@dataclasses.dataclass(frozen=True)
class Optimization:
    """An optimizer object, or a function that makes one, keeps its own rate and decay."""

    optimizer: Literal["sgd", "adamw", "lars", "lamb"] | Optimizer | Callable[[], Any] = "adamw"
    learning_rate: Amount | OfStep = 1e-3  # The peak. A function gives the rate at every step.
    schedule: Literal["cosine", "linear", "step", "constant"] | OfStep = "cosine"
    warmup: Amount = 0.05  # Below 1, a share of the run. Otherwise steps.
    drop_at: Sequence[Amount] = (1 / 3, 2 / 3, 8 / 9)  # Where 'step' divides by ten, likewise.
    momentum: Share = 0.9
    weight_decay: Amount = 0.0  # Of matrices and kernels, not of biases and norms.
    clip_norm: Amount | None = None  # Of the whole batch's gradient.
    ema_decay: Fraction | Average | None = None  # Evaluation and export then use averaged weights.
    beta_2: Fraction = 0.999  # Of AdamW and LAMB.
    epsilon: Amount | None = None  # Likewise. None is 1e-7 for AdamW, and 1e-6 for LAMB.
    final_learning_rate: Amount = 0.0  # The least that a schedule falls to.
    groups: Sequence[Annotated[Group, Having("variables", "a Group")]] = ()
    # The fields that the user did not give, with their values. `dataclasses.replace` passes it on.
    not_given: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_fields(self)
        arguments = vars(self).pop("_arguments")
        values = _values_of(self)
        if self.not_given is None:
            not_given = {name: values[name] for name in values.keys() - arguments}
        else:
            not_given = {name: x for name, x in self.not_given.items() if values[name] is x}
        object.__setattr__(self, "not_given", not_given)

    def is_given(self, name: str) -> bool:
        """Whether the user set this field, to whatever value."""
        return name not in (self.not_given or {})

    def with_given(self, names: Collection[str]) -> "Optimization":
        """The same values, of which the user gave just these."""
        others = {name: value for name, value in _values_of(self).items() if name not in names}
        return dataclasses.replace(self, not_given=others)


@dataclasses.dataclass(frozen=True)
class Settings:
    # If None, `epochs` or else the task gives the length. For 'auto', see `Task.usual_settings`.
    train_steps: Count | Literal["auto"] | None = None
    epochs: Amount | None = None
    global_batch_size: Count = 32
    microbatch_size: Count | Literal["auto"] | None = None  # A replica's. None is its whole share.
    memory_budget: Bytes | None = None  # What 'auto' may use on each replica.
    seed: Annotated[int, Range(0, 2**32 - 1, whole=True)] = 0
    steps_per_loop: Count = 50  # Steps between returns to the host, and between log lines.
    checkpoint_every: Count | None = 500
    checkpoint_seconds: Amount | None = None
    # The newest. The best is kept too. None is as many as the run kept before, or else 3.
    keep_checkpoints: Count | None = None
    eval_every: Count | Literal["auto"] | None = 500  # The last step is always evaluated and saved.
    monitor: str | None = None  # In place of the task's. 'min:NAME' or 'max:NAME'.
    patience: Count | None = None  # Stop after this many evaluations without a new best.
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # See `precision_on`.
    recompute: bool = False  # Recompute activations in the backward pass, to save memory.
    xla: bool = False  # Compile the forward and backward pass. For GPUs: a TPU always does.
    init_from: str | None = None  # A run, or a checkpoint, whose weights a new run starts from.
    profile_steps: tuple[Whole, Whole] | None = None  # Trace from the first of these to the second.
    run_bytes: Count = RUN_BYTES  # The length of a shuffled read. Fixed with the run's order.
    optimization: Optimization = dataclasses.field(default_factory=Optimization)
    data: DataOptions = dataclasses.field(default_factory=DataOptions)
    input: InputOptions = dataclasses.field(default_factory=InputOptions)
    # For those of the task's objectives that are not to be optimized by `optimization`.
    objectives: Mapping[str, Annotated[Optimization, Having("schedule", "an Optimization")]] = (
        dataclasses.field(default_factory=dict)
    )

    def __post_init__(self) -> None:
        check_fields(self)
        if self.init_from is not None:
            object.__setattr__(self, "init_from", os.fspath(self.init_from))
        if self.monitor:
            Monitor.parse(self.monitor)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Settings":
        """As they were stored, unchecked: the release that ran with them may have checked less."""
        data = {**content["data"], "fields": unchecked(RecordFields, content["data"]["fields"])}
        nested: dict[str, Any] = {
            "optimization": unchecked(Optimization, content["optimization"]),
            "data": unchecked(DataOptions, data),
            "input": unchecked(InputOptions, content["input"]),
        }
        return unchecked(cls, content | nested)

    def to_json(self) -> dict[str, Any]:
        """An optimizer or a function is only described, so that a change to it can be reported."""
        return _described(self)

    def with_optimization(self, own: Mapping[str, Any]) -> "Settings":
        """With a task's `own` values for those fields of `optimization` that are not set."""
        usual, options = Optimization(), self.optimization
        taken = {
            name: value
            for name, value in own.items()
            if not options.is_given(name) and getattr(options, name) == getattr(usual, name)
        }
        not_given = {**(options.not_given or {}), **taken}
        options = dataclasses.replace(options, **taken, not_given=not_given)
        return dataclasses.replace(self, optimization=options)

    def total_steps(self, examples: int | None, by_default: int | None = None) -> int:
        """`by_default` is how many examples to train on, if no length is set."""
        assert self.train_steps != "auto"  # The task has chosen by now.
        if self.train_steps:
            return self.train_steps
        if by_default and not self.epochs:
            return math.ceil(by_default / self.global_batch_size)
        if not self.epochs or not examples:
            raise UserError("Set TRAIN_STEPS, or EPOCHS when Lockstep reads the data itself.")
        return math.ceil(self.epochs * examples / self.global_batch_size)

    def precision_on(self, device: str) -> str:
        """A TPU has no float16."""
        if device == "TPU" and self.precision in ("auto", "float16"):
            return "bfloat16"
        return "float32" if self.precision == "auto" else self.precision

    def replica_batch(self, replicas: int) -> int:
        size = self.global_batch_size
        if size % replicas:
            raise UserError(
                f"GLOBAL_BATCH_SIZE is {size}, which {replicas} replicas cannot share equally. "
                f"Use a multiple of {replicas}, such as {-(-size // replicas) * replicas}."
            )
        share = size // replicas
        if isinstance(self.microbatch_size, int) and share % self.microbatch_size:
            raise UserError(
                f"MICROBATCH_SIZE is {self.microbatch_size}, which does not divide a replica's "
                f"{share} examples (GLOBAL_BATCH_SIZE {size} over {replicas} replicas). "
                f"Use one of: {abridged(divisors(share))}."
            )
        return share


def _values_of(settings: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(settings) if field.compare)
    return {name: getattr(settings, name) for name in names}


def _described(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = _values_of(value)
    if isinstance(value, Mapping):
        return {name: _described(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    if not (callable(value) or hasattr(value, "get_config")):
        return value
    described = {"class": type(value).__name__}
    with contextlib.suppress(
        AttributeError, NotImplementedError
    ):  # A schedule need have no config.
        described |= {
            name: _described(x) for name, x in value.get_config().items() if name != "name"
        }
    return described


def divisors(number: int) -> list[int]:
    return [candidate for candidate in range(1, number + 1) if number % candidate == 0]
