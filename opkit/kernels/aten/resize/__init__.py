"""Upsampling and grid sampling of images.

`taps` has the weighted sums along one axis, which adaptive pooling and padding use too.
"""
