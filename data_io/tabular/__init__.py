"""Converts CSV files, Parquet files and DataFrames into rows that can be read by number."""
