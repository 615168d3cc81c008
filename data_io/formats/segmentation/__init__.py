"""Masks, and what the values in them stand for."""
