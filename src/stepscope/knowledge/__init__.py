"""Facts about the world, not about one file: names of kernels and calls, operator costs, device peaks."""
