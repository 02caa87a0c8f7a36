"""Operators that copy elements to other places: casts, joins, padding and rearrangements."""
