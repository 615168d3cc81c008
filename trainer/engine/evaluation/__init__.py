"""Evaluation: the step on the devices, and the metrics that the host computes from it."""
