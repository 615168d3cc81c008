"""Speed and memory, as ratios against peers in the same run. See docs/benchmarks.md."""
