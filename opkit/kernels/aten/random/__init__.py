"""Operators that draw random numbers: rand, randn and dropout."""
