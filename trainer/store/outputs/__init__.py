"""Writing exports and predictions, so that a crash leaves the old result or the new one."""
