"""Operators that make a tensor out of nothing."""
