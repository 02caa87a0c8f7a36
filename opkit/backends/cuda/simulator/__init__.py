"""The "sim" driver: it runs CUDA C++ on the CPU, and checks every access. See docs/cuda.md."""
