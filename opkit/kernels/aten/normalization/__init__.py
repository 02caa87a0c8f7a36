"""Softmax, and layer, group and batch normalization."""
