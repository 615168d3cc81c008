"""Choosing validation examples that stand for new data."""
