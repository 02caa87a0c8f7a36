"""The exercises of each lesson, with their solutions: `lesson01.py` belongs to `01_*.ipynb`."""
