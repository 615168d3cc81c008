"""Starting or resuming a run."""
