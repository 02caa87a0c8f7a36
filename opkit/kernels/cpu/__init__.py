"""What the optimized CPU kernels share: C++ headers, launch helpers, and the copy kernel."""
