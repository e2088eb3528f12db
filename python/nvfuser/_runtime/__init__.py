"""Running a fusion on one device: its executors, their options, and profiles."""
