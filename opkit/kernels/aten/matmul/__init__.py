"""Matrix products: mm, bmm, addmm and matmul. `cpu` chooses between BLAS and matmul.cpp."""
