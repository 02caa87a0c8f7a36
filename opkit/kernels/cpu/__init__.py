"""What the optimized kernels of several families share."""
