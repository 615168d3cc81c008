"""Where examples come from: formats, sources, the order, and the input pipeline.

To follow an example from disk to device, read `dataset`, which opens a path as a `Source` for each
split, then `order`, which says what to train on next, and then `pipeline`, which reads and batches.
"""
