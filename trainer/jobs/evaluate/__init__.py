"""Loading and scoring the checkpoints of a stored run."""
