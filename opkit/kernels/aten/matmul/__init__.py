"""Matrix products: mm, bmm, addmm and matmul. `cpu` launches the optimized CPU kernels."""
