"""The patterns that derive an operator's overloads and kernels from its definition."""
