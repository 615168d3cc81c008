"""Checking that a batch gives the same loss and gradients however it is cut up."""

import dataclasses
import functools

import numpy as np

from data_io.base.errors import UserError
from trainer.cluster import strategy
from trainer.jobs.check.batch_gradients import BatchGradients, GradientFunction, gradient_function
from trainer.jobs.check.rehearsal import CheckFailed, CheckNotRun, Rehearsal, within_time_limit
from trainer.jobs.setup.assembly import Assembly
from trainer.jobs.setup.virtual_batches import MicrobatchPlanner, with_virtual_batch_size
from trainer.store import checkpoints

_MICROBATCH_SIZE = 2
_REPLICAS = 2
_MAX_BATCHES = 6
# Rounding can tip a ReLU, which moves a gradient far more than a loss.
_VALUE_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 1e-2
# At a minimum the examples' gradients cancel, and little but rounding is left. So they are taken to
# be at least this large, relative to the loss.
_MIN_GRADIENT_NORM = 1e-3


class TopologyChecks:
    """Compares microbatches and replicas with one replica that holds all that it can."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        self._rehearsal = rehearsal
        self._reference = rehearsal.assembly

    def check_microbatches(self) -> str:
        reference = self._reference
        planner = reference.microbatch_planner
        self._require_real_microbatch_is_possible(planner)
        size, layout = planner.choose(_MICROBATCH_SIZE, is_size_given=False, is_resume=False)
        if mixing_op := reference.network.training_facts.mixing_op:
            return (
                f"The step looks across examples (at {mixing_op}), so it runs on one virtual batch "
                "at a time, whatever the microbatch."
            )
        in_microbatches = dataclasses.replace(reference, microbatch_size=size, layout=layout)
        return self._compare(in_microbatches, f"Microbatches of {size}")

    def check_replicas(self) -> str:
        try:
            cluster = strategy.connect(strategy.Hardware(cpu_replicas=_REPLICAS))
        except UserError as error:
            raise CheckNotRun(error.message) from None
        return self._compare(self._rehearsal.build_copy(cluster), "Two replicas")

    def _require_real_microbatch_is_possible(self, planner: MicrobatchPlanner) -> None:
        """Raises what the real run would, on one replica."""
        real = self._rehearsal.real_settings
        real_planner = dataclasses.replace(planner, settings=with_virtual_batch_size(real, None))
        limit = real.microbatch_size if isinstance(real.microbatch_size, int) else None
        real_planner.choose(limit, is_size_given=bool(real.virtual_batch_size), is_resume=False)

    @functools.cached_property
    def _reference_gradients(self) -> GradientFunction:
        return gradient_function(self._reference)

    @functools.cached_property
    def _weights(self) -> dict[str, np.ndarray]:
        variables = self._reference.network.variables
        return {name: variable.numpy() for name, variable in variables.items()}

    def _reset_weights(self, assembly: Assembly) -> None:
        """Each call must start from the same weights, and a call of a model may change them."""
        checkpoints.assign_exactly(assembly.network.variables, self._weights, "The first model")

    def _compare(self, assembly: Assembly, label: str) -> str:
        """Compares `assembly`, given pieces of each batch, with the reference given all of it."""
        piece_gradients = gradient_function(assembly)
        for batch in within_time_limit(self._rehearsal.batches(_MAX_BATCHES)):
            self._reset_weights(self._reference)
            expected = self._reference_gradients(batch)
            self._reset_weights(assembly)
            actual = piece_gradients(batch)

            expected_loss = expected.metrics["loss"]
            actual_loss = actual.metrics["loss"]
            loss_error = _relative_difference(np.array(expected_loss), np.array(actual_loss))
            gradient_error = _relative_difference(
                _flat_gradients(expected),
                _flat_gradients(actual),
                min_norm=_MIN_GRADIENT_NORM * abs(expected_loss),
            )
            if gradient_error > _GRADIENT_TOLERANCE or loss_error > _VALUE_TOLERANCE:
                raise CheckFailed(
                    f"{label} give a loss of {actual_loss:.5g} where one batch gives "
                    f"{expected_loss:.5g}, and gradients that differ by {gradient_error:.1%}. "
                    "Look for a custom gradient that mixes examples, for a use of the batch's "
                    "size, or for a layer that talks to other replicas."
                )
        with_batch_norm = ", with BatchNorm" if assembly.network.batch_norms() else ""
        return f"{label} give the loss and gradients of one batch{with_batch_norm}."


def _flat_gradients(result: BatchGradients) -> np.ndarray:
    return np.concatenate([np.ravel(gradient) for gradient in result.gradients.values()])


def _relative_difference(first: np.ndarray, second: np.ndarray, min_norm: float = 0.0) -> float:
    norm = max(float(np.linalg.norm(first)), float(np.linalg.norm(second)), min_norm, 1e-6)
    return float(np.linalg.norm(first - second) / norm)
