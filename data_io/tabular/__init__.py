"""Tables as they are saved: from files or a DataFrame to rows that can be read by number."""
