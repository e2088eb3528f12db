"""Running a fusion whose axes are bound to `ParallelType.stream`, as host loops over chunks.

A chunk is to a trip what a shard is to a rank, so the ops are divided by the rules of `_distributed`.
cuts -> stages -> parts. `runner` calls them, keeps the plans and runs them.
"""
