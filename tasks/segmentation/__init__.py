"""Semantic segmentation: a class for every pixel, from a light encoder and decoder."""
