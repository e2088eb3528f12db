"""Breaking ops into those that `aten` translates, while the program is traced."""
