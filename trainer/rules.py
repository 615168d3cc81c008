"""Behaviour that has changed between versions. A run keeps, in run.json, what it began with."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from data_io.hints import Hints


@dataclasses.dataclass(frozen=True)
class Rules:
    """A new run has the defaults. `store.migrations` gives an older run the ones it began with."""

    # Data.
    holds_out_by_content: bool = True  # If not, by the examples' indexes.
    searches_for_ties: bool = True  # Groups, near-duplicates and time, before holding out.
    leaves_out_trained_examples: bool = True  # Of the examples that are scored.
    hint_overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    # The model.
    has_virtual_batches: bool = True  # If not, the model sees one replica's microbatch.
    synchronizes_batch_norm: bool = True  # Without those, in layers that the task marks as 'auto'.
    seeds_every_random_op: bool = True  # If not, only plain Dropout layers follow the example.
    tracks_unlisted_variables: bool = True  # Those that the step reads and the model does not list.
    wraps_keras_3_layers: bool = True  # Within a functional model of tf_keras.
    refuses_lookup_table_writes: bool = True

    # Evaluation.
    validates_with_model_loss: bool = True  # Whether `loss` includes the model's own losses.
    checks_repeatable_evaluation: bool = True

    # Tasks made from a compiled Keras model.
    starts_at_compiled_loss_scale: bool = True
    explicit_defaults_override_compiled_optimizer: bool = True
    disabled_adapter_features: Sequence[str] = ()

    # The command line.
    resumes_with_shipped_recipes: bool = True  # If not, the run's config.gin takes their place.
    # Settings of the task that keep the run's values, where only a shipped recipe gives others.
    settings_kept_from_recipes: Sequence[str] = ()
    has_trust_notes: bool = True  # Whether the user's state folder lists the modules that it names.

    def applied_to(self, hints: Hints) -> Hints:
        """The hints with which this run reads its data. A `box_frame` that the user gave stays."""
        overrides = dict(self.hint_overrides)
        if hints.box_frame:
            overrides.pop("box_frame", None)
        return dataclasses.replace(hints, **overrides)
