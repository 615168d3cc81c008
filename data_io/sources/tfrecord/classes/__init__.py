"""The class names of other people's TFRecords."""
