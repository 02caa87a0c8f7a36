from compile_cache import compile_cache  # noqa: F401
