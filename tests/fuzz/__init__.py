"""A differential fuzzer: random graphs, run through generated kernels and through plain torch at float64."""
