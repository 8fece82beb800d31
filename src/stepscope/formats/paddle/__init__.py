"""PaddlePaddle's profiler, 2.3 to 3.3, in both of its formats."""
