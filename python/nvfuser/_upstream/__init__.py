"""Spellings, refusals and commands that exist only so that programs written for upstream nvFuser run."""
