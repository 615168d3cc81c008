"""Every private name of Keras, Orbit, gin and TensorFlow's that the trainer uses.

tests/test_internals.py has a test for each, which fails when an upgrade changes it.
"""

from data_io.base.internals import skip_autograph

# Converting these would take half of a start. They reach users' code through `with_autograph`.
skip_autograph(
    "trainer.cluster", "trainer.engine", "trainer.jobs.setup.behaviour", "trainer.model", __name__
)

# ruff: noqa: E402  # ALIAS
# isort: off  # ALIAS
from data_io.base.internals import with_autograph as with_autograph  # ALIAS
from trainer.internals.gin_registry import arguments_read as gin_arguments_read  # noqa: F401  # ALIAS
from trainer.internals.gin_registry import configurables as gin_configurables  # noqa: F401  # ALIAS
from trainer.internals.gin_registry import is_constant as is_gin_constant  # noqa: F401  # ALIAS
from trainer.internals.gin_registry import reading_first as gin_reading_first  # noqa: F401  # ALIAS
from trainer.internals.keras_layers import built_shape as built_shape  # ALIAS
from trainer.internals.keras_layers import (
    drop_bessels_correction as drop_bessels_correction,  # ALIAS
)
from trainer.internals.keras_layers import in_inference as in_inference  # ALIAS
from trainer.internals.keras_layers import (
    is_symbolic_in_tf_keras as is_symbolic_in_tf_keras,  # ALIAS
)
from trainer.internals.keras_layers import is_training as is_training  # ALIAS
from trainer.internals.keras_layers import keeping_global_state as keeping_global_state  # ALIAS
from trainer.internals.keras_layers import layers_directly_within as layers_directly_within  # ALIAS
from trainer.internals.keras_layers import layers_within as layers_within  # ALIAS
from trainer.internals.keras_layers import mask_of as mask_of  # ALIAS
from trainer.internals.keras_layers import (
    restart_layer_numbering as restart_layer_numbering,  # ALIAS
)
from trainer.internals.keras_layers import set_mask as set_mask  # ALIAS
from trainer.internals.keras_optimizers import build_optimizer as build_optimizer  # ALIAS
from trainer.internals.keras_optimizers import (
    copy_decay_exclusions as copy_decay_exclusions,  # ALIAS
)
from trainer.internals.keras_optimizers import (
    excludes_other_variables as excludes_other_variables,  # ALIAS
)
from trainer.internals.keras_optimizers import has_been_built as has_been_built  # ALIAS
from trainer.internals.keras_optimizers import optimizer_like as optimizer_like  # ALIAS
from trainer.internals.keras_optimizers import rate_of as rate_of  # ALIAS
from trainer.internals.keras_optimizers import state_variables as without_settings  # noqa: F401  # ALIAS
from trainer.internals.keras_optimizers import (
    stop_summing_gradients as stop_summing_gradients,  # ALIAS
)
from trainer.internals.tf_runtime import drop_iterator as drop_iterator  # ALIAS
from trainer.internals.tf_runtime import report_to_cluster as report_to_cluster  # ALIAS
from trainer.internals.tf_runtime import split_cpu_after_start as split_cpu_after_start  # ALIAS
from trainer.internals.tf_runtime import (
    without_broadcast_of_initial_values as without_broadcast_of_initial_values,
)  # ALIAS
from trainer.internals.tf_tracing import as_the_only_replica as as_the_only_replica  # ALIAS
from trainer.internals.tf_tracing import (
    calling_functions_through as calling_functions_through,  # ALIAS
)
from trainer.internals.tf_tracing import handle_of as handle_of  # ALIAS
from trainer.internals.tf_tracing import handles as handles  # ALIAS
from trainer.internals.tf_tracing import is_being_compiled as is_being_compiled  # ALIAS
from trainer.internals.tf_tracing import is_trackable as is_trackable  # ALIAS
from trainer.internals.tf_tracing import read_only_inputs as only_read_by  # noqa: F401  # ALIAS
from trainer.internals.tf_tracing import rebind_to_new_variables as with_stand_ins  # noqa: F401  # ALIAS
from trainer.internals.tf_tracing import seeds_from as seeds_from  # ALIAS
from trainer.internals.tf_tracing import watching_ops as watching_ops  # ALIAS
