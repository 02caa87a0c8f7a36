"""How `check_op` works. Start at `check.py`; `stages.py` has the checks in their order."""
