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
    ByteCount,
    HasAttribute,
    NonNegativeFloat,
    NonNegativeInt,
    NumberRange,
    PositiveInt,
    Proportion,
    ProportionBelowOne,
    build_unchecked,
    check_fields,
)
from data_io.dataset import DataOptions
from data_io.order import RUN_BYTES
from data_io.sources.options import InputOptions
from data_io.sources.tfrecord.schemas import RecordFields
from tasks.objectives import AveragingRule
from trainer.monitor import Monitor

Optimizer = Annotated[Any, HasAttribute("apply_gradients", "an optimizer")]
Average = Annotated[AveragingRule, HasAttribute("decay_at", "an AveragingRule")]
T = TypeVar("T")
FunctionOfStep = Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class Group:
    """Variables that have their own learning rate or weight decay, or that are frozen.

    A variable belongs to the first group in `Optimization.groups` that matches and has not ended.

    Args:
        variables: A regular expression, which is searched for in each variable's name.
        rate: Their learning rate, as a multiple of the optimizer's.
        weight_decay: Their weight decay, for biases and norms too. None keeps the usual one.
        frozen: Whether to leave them unchanged.
        until: The step at which the group ends. Below 1, a fraction of the run. None is never.

    Raises:
        UserError: If an argument has the wrong type or range.
    """

    variables: str = ""
    rate: NonNegativeFloat = 1.0
    weight_decay: NonNegativeFloat | None = None
    frozen: bool = False
    until: NonNegativeFloat | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        try:
            re.compile(self.variables)
        except re.error as error:
            raise UserError(
                f"The group '{self.variables}' is no regular expression ({error}). Write a part "
                "of the variables' names, as in 'encoder' or 'bias|gamma'."
            ) from error


def _recording_argument_names(cls: type[T]) -> type[T]:
    """Lets `__post_init__` tell a default from an argument that equals it."""
    original_init = cls.__init__

    @functools.wraps(original_init)
    def init(self: T, *args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(original_init).bind(self, *args, **kwargs)
        vars(self)["_argument_names"] = set(bound.arguments)
        original_init(self, *args, **kwargs)

    cls.__init__ = init  # type: ignore[assignment,method-assign]
    return cls


@_recording_argument_names
@dataclasses.dataclass(frozen=True)
class Optimization:
    """How gradients become updates: the optimizer, its schedule, decay, clipping and averaging.

    Args:
        optimizer: 'sgd', 'adamw', 'lars' or 'lamb'. Or an optimizer of Keras 3, tf_keras or Model
            Garden, or a function that makes one. That keeps its own rate and weight decay.
        learning_rate: The peak of the schedule. Or a function from the step to the rate.
        schedule: 'cosine', 'linear', 'step' or 'constant'. Or a function from the step to the rate.
        warmup: The steps over which the rate rises to its peak. Below 1, a fraction of the run.
        drop_at: The steps at which 'step' divides the rate by ten. Below 1, fractions of the run.
        momentum: That of SGD and LARS, and the first beta of AdamW and LAMB.
        weight_decay: For kernels and embeddings, and not for biases and norms.
        clip_norm: The largest global norm of the gradient, which is that of the whole batch.
        ema_decay: Keeps a moving average of the weights, which evaluation and export then use.
        beta_2: The second beta of AdamW and LAMB.
        epsilon: That of AdamW and LAMB. None is 1e-7 for AdamW, and 1e-6 for LAMB.
        final_learning_rate: The lowest rate that a schedule falls to.
        groups: `Group`s of variables that have a rate or a decay of their own.
        not_given: For Lockstep's own use. The fields that the user left out, with their values.

    Raises:
        UserError: If an argument has the wrong type or range.
    """

    optimizer: Literal["sgd", "adamw", "lars", "lamb"] | Optimizer | Callable[[], Any] = "adamw"
    learning_rate: NonNegativeFloat | FunctionOfStep = 1e-3
    schedule: Literal["cosine", "linear", "step", "constant"] | FunctionOfStep = "cosine"
    warmup: NonNegativeFloat = 0.05
    drop_at: Sequence[NonNegativeFloat] = (1 / 3, 2 / 3, 8 / 9)
    momentum: Proportion = 0.9
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: NonNegativeFloat | None = None
    ema_decay: ProportionBelowOne | Average | None = None
    beta_2: ProportionBelowOne = 0.999
    epsilon: NonNegativeFloat | None = None
    final_learning_rate: NonNegativeFloat = 0.0
    groups: Sequence[Annotated[Group, HasAttribute("variables", "a Group")]] = ()
    # A field, so that `dataclasses.replace` passes it on.
    not_given: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_fields(self)
        argument_names = vars(self).pop("_argument_names")
        values = _values_of(self)
        if self.not_given is None:
            not_given = {name: values[name] for name in values.keys() - argument_names}
        else:  # This is a copy. A field that `dataclasses.replace` changed now counts as given.
            not_given = {
                name: value for name, value in self.not_given.items() if values[name] is value
            }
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
    """Everything about a run, other than its task, its data and its hardware.

    Args:
        train_steps: The run's length. With None, `epochs` or else the task gives it. With 'auto',
            the task's `usual_settings` does.
        epochs: The run's length in passes over the training data.
        global_batch_size: The examples in one update, over all replicas.
        virtual_batch_size: The examples that the model sees together, as in BatchNorm or MixUp.
            None is the run's own, or for a new run about an eighth of the global batch, from 8
            to 32.
        microbatch_size: The examples that a replica holds at once. None is all of its part of the
            global batch, and 'auto' is the most that fit in memory.
        memory_budget: The bytes that 'auto' may use on each replica.
        seed: Fixes the initial weights, the order of the examples, and every random op.
        steps_per_loop: The steps between returns to the host, and so between lines of the log.
        checkpoint_every: The steps between checkpoints. The last step is always saved.
        checkpoint_seconds: Also saves once this long has passed since the last checkpoint.
        keep_checkpoints: How many of the newest to keep, beside the best. None is as many as the
            run kept before, or else 3.
        keep_every: Saves at each multiple of this step, and never deletes those checkpoints.
        eval_every: The steps between evaluations. The last step is always evaluated.
        monitor: The metric that picks the best checkpoint, as 'min:NAME' or 'max:NAME'. None is
            the task's own. With several validation sets, 'min:SET/NAME' also says on which.
        patience: Stops after this many evaluations without a new best.
        precision: That of the model's computation. 'auto' is bfloat16 on a TPU, and else float32.
        recompute: Whether to recompute activations in the backward pass, to save memory.
        xla: Whether to compile the forward and backward pass. 'auto' does so on one GPU, if the
            model allows it. A TPU always does.
        bitwise: Whether to give the same bits on any replicas, workers, microbatches and core
            counts of one kind of processor.
        shard_optimizer: Whether each replica keeps and updates only its slice of the optimizer's
            state, of the averaged weights and of the accumulated gradients.
        skip_steps_over: Leaves out an update whose gradient norm is over this, or is not finite.
        init_from: A run, or a checkpoint, whose weights a new run starts from.
        profile_steps: The first and the last step for the profiler to trace.
        run_bytes: The size of one read of neighbouring records. It is fixed with the run's order.
        optimization: The optimizer and its schedule.
        data: How the data is read and split.
        input: How the input pipeline uses memory and threads.
        objectives: By name, the `Optimization` of each objective that is to have its own.

    Raises:
        UserError: If an argument has the wrong type or range.
    """

    train_steps: PositiveInt | Literal["auto"] | None = None
    epochs: NonNegativeFloat | None = None
    global_batch_size: PositiveInt = 32
    microbatch_size: PositiveInt | Literal["auto"] | None = None
    memory_budget: ByteCount | None = None
    seed: Annotated[int, NumberRange(0, 2**32 - 1, whole=True)] = 0
    steps_per_loop: PositiveInt = 50
    checkpoint_every: PositiveInt | None = 500
    checkpoint_seconds: NonNegativeFloat | None = None
    keep_checkpoints: PositiveInt | None = None
    eval_every: PositiveInt | Literal["auto"] | None = 500
    monitor: str | None = None
    patience: PositiveInt | None = None
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    recompute: bool = False
    xla: bool | Literal["auto"] = "auto"
    init_from: str | None = None
    profile_steps: tuple[NonNegativeInt, NonNegativeInt] | None = None
    run_bytes: PositiveInt = RUN_BYTES
    optimization: Optimization = dataclasses.field(default_factory=Optimization)
    data: DataOptions = dataclasses.field(default_factory=DataOptions)
    input: InputOptions = dataclasses.field(default_factory=InputOptions)
    objectives: Mapping[
        str, Annotated[Optimization, HasAttribute("schedule", "an Optimization")]
    ] = dataclasses.field(default_factory=dict)
    virtual_batch_size: PositiveInt | None = None
    bitwise: bool = False
    shard_optimizer: bool = False
    skip_steps_over: NonNegativeFloat | None = None
    keep_every: PositiveInt | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if self.bitwise and self.shard_optimizer:
            raise UserError(
                "Settings.shard_optimizer sums norms over slices, so their last bits depend on the "
                "number of replicas. Drop it, or drop Settings.bitwise."
            )
        if self.init_from is not None:
            object.__setattr__(self, "init_from", os.fspath(self.init_from))
        if self.monitor:
            Monitor.parse(self.monitor)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Settings":
        """Stored settings. They are not checked, since a run that has used them must still open."""
        data = {
            **content["data"],
            "fields": build_unchecked(RecordFields, content["data"]["fields"]),
        }
        nested: dict[str, Any] = {
            "optimization": build_unchecked(Optimization, content["optimization"]),
            "data": build_unchecked(DataOptions, data),
            "input": build_unchecked(InputOptions, content["input"]),
        }
        return build_unchecked(cls, content | nested)

    def to_json(self) -> dict[str, Any]:
        """The settings as JSON. An optimizer or a function is described, so a change shows."""
        return _describe_as_json(self)

    def with_optimization(self, task_values: Mapping[str, Any]) -> "Settings":
        """A copy with the task's values for the fields of `optimization` that the user left out."""
        defaults = Optimization()
        options = self.optimization
        taken = {
            name: value
            for name, value in task_values.items()
            if not options.is_given(name) and getattr(options, name) == getattr(defaults, name)
        }
        not_given = {**(options.not_given or {}), **taken}
        options = dataclasses.replace(options, **taken, not_given=not_given)
        return dataclasses.replace(self, optimization=options)

    def total_steps(self, examples: int | None, by_default: int | None = None) -> int:
        """The run's length, for so many training `examples`.

        `by_default` is how many examples to train on in all, if no length is set.
        """
        assert self.train_steps != "auto"  # The task has chosen by now.
        if self.train_steps:
            return self.train_steps
        if by_default and not self.epochs:
            return math.ceil(by_default / self.global_batch_size)
        if not self.epochs or not examples:
            raise UserError("Set TRAIN_STEPS, or EPOCHS when Lockstep reads the data itself.")
        return math.ceil(self.epochs * examples / self.global_batch_size)

    def precision_on(self, device: str) -> str:
        """The precision to use on a 'CPU', 'GPU' or 'TPU'. A TPU has no float16."""
        if device == "TPU" and self.precision in ("auto", "float16"):
            return "bfloat16"
        return "float32" if self.precision == "auto" else self.precision

    def replica_batch(self, replicas: int) -> int:
        """Each replica's examples in a step. Raises UserError if the sizes do not divide."""
        size = self.global_batch_size
        if size % replicas:
            raise UserError(
                f"GLOBAL_BATCH_SIZE is {size}, which {replicas} replicas cannot share equally. "
                f"Use a multiple of {replicas}, such as {math.ceil(size / replicas) * replicas}."
            )
        per_replica = size // replicas
        if isinstance(self.microbatch_size, int) and per_replica % self.microbatch_size:
            raise UserError(
                f"MICROBATCH_SIZE is {self.microbatch_size}, which does not divide a replica's "
                f"{per_replica} examples (GLOBAL_BATCH_SIZE {size} over {replicas} replicas). "
                f"Use one of: {abridged(divisors(per_replica))}."
            )
        return per_replica


def _values_of(settings: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(settings) if field.compare)
    return {name: getattr(settings, name) for name in names}


def _describe_as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = _values_of(value)
    if isinstance(value, Mapping):
        return {name: _describe_as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_describe_as_json(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    if not (callable(value) or hasattr(value, "get_config")):
        return value
    described = {"class": type(value).__name__}
    # A schedule need have no config.
    with contextlib.suppress(AttributeError, NotImplementedError):
        described |= {
            name: _describe_as_json(item)
            for name, item in value.get_config().items()
            if name != "name"
        }
    return described


def divisors(number: int) -> list[int]:
    return [candidate for candidate in range(1, number + 1) if number % candidate == 0]
