"""Fusion, the record of the calls that made it, and printing and saving that record."""
