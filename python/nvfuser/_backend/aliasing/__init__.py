"""Keeping views, overlapping inputs and writes in place true to eager, where AOTAutograd would not."""
