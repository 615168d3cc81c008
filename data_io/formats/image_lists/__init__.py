"""CSV and JSON files that list images with their labels."""
