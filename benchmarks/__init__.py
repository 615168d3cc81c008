"""Measurements of Lockstep's speed and memory, beside other libraries. See docs/benchmarks.md."""
