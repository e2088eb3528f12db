"""Running the steps of a compiled graph: one at a time at first, and then as planned runs."""
