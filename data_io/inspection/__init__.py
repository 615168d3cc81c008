"""Describing data: counts, near-duplicates, and what became of each file."""
