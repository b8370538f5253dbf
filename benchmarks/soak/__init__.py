"""Chaos on real processes: `python -m benchmarks.soak`."""
