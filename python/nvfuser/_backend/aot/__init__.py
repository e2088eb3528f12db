"""Calling AOTAutograd, and compiling a backward graph again when some gradients are absent."""
