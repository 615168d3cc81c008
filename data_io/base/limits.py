"""Limits far above real use. Data beyond them is refused before any memory is spent on it."""

MAX_PIXELS = 150_000_000  # TensorFlow's JPEG decoder gives up at 179 million.
MAX_SIDE = 1_000_000  # Its PNG decoder gives up just beyond.
MAX_RECORD_BYTES = 1 << 30
MAX_CLASSES = 1_000_000
MAX_RECORDS = 10_000_000_000  # In a split.
MAX_LISTED_RECORDS = 100_000_000  # For a larger split, nothing keeps a value for each record.
MAX_VALUE = 1e150  # A little further, its square overflows a float64.
MAX_NESTING = 64  # Levels in a file of YAML, JSON, XML or gin. Their readers recurse.
MAX_ALIASED_SIZE = 1_000_000  # Values and characters that a YAML file's aliases stand for, in all.
