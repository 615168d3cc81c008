"""From summed gradients to new weights: optimizers, schedules, clipping and loss scaling."""
