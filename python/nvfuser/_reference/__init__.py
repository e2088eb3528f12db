"""The reference evaluator, which runs a fusion with torch ops, and validation against it."""
