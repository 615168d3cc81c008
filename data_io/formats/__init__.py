"""Readers that list loose images and their labels or boxes, ready for packing."""
