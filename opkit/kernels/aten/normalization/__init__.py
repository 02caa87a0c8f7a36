"""Softmax, layer and group normalization (in `normalization`), and batch normalization."""
