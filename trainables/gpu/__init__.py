"""GPU training: CUDA streams and graphs, Triton kernels and self-checks."""
