"""Rules about what Python does between kernels."""
