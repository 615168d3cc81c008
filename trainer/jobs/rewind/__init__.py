"""Going back to any step of a stored run: to look at it, or to go on from it in another way."""
