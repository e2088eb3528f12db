"""Checks and times nvfuser beside its peers: `python -m benchmarks`. docs/performance.md has the method."""
