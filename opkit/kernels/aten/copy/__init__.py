"""Operators that copy elements: clone, casts, fill, cat, stack, padding, flip, roll and repeat."""
