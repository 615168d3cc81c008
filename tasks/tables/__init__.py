"""What `Arrays` does with a table's columns, which have text, gaps and skew."""
