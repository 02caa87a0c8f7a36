"""Max, average and adaptive pooling, and their gradients. `cpu` launches pooling.cpp."""
