"""Getting calls of attention to torch's fused kernels, while they are traced."""
