"""The graph compiler. Start with program.py, which lists the stages."""
