"""One folder for each thing that a user asks for, and `setup` for what they have in common."""
