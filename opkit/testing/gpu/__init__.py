"""Checking and timing a real GPU, for `opkit doctor --gpu`. The test suite runs the same cases."""
