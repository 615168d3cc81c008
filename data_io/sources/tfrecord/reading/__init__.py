"""Fetching any records of TFRecord files, by their indexes."""
