"""Every private name of Keras, Orbit, gin and TensorFlow's that the trainer uses.

tests/test_internals.py has a test for each, which fails when an upgrade changes it.
"""

from data_io.base.internals import skip_autograph

# Converting these would take half of a start. They reach users' code through `with_autograph`.
skip_autograph(
    "trainer.cluster", "trainer.engine", "trainer.jobs.setup.behaviour", "trainer.model", __name__
)
