"""Operators that compute each element from the inputs' elements at the same index."""
