"""JAX, TensorFlow and anything else that XLA's profiler records."""
