"""Operators that give another view of the same storage."""
