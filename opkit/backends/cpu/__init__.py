"""The CPU backend: a C++ toolchain, a cache of compiled loops, and threads to run them."""
