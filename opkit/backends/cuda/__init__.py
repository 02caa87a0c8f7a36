"""CUDA: one source and one launcher, over two drivers (CuPy on "cuda", a simulator on "sim")."""
