"""Sequences of any length, in rows of one length: packed together, or sorted into buckets."""
