"""The checks. Each takes a harness and a case, and raises a `Finding` if the kernel is wrong."""
