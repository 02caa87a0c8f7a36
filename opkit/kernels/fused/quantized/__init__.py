"""Operators on quantized numbers, in which a small integer stands for `(it - zero_point) * scale`.

`conversions` turns floats into such integers and back. `nbits` multiplies floats by quantized
weights, which saves memory traffic. `integer` multiplies two quantized matrices, which also saves
arithmetic.
"""
