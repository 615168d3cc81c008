"""Measuring what limits a run, and what would help."""
