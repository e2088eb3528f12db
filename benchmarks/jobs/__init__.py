"""Whole jobs as people run them: training, optimiser and inference steps under each backend."""
