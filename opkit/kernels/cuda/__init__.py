"""What the CUDA kernels share. A family's own are in a `.cu` file beside its definitions."""
