"""The one reader of CSV and the like, for tables to learn from and for lists of images."""
