"""From a task's `input_fn` to the iterator that the devices read."""
