"""Rewrites of a traced graph, and its split into forward and backward."""
