"""How `Arrays` encodes its data. Most of it is for tables, with text, missing values and skew."""
