"""How `check_op` works. Start at `check.py`; `overload_check.py` picks the kernels to run.

`stages.py` has the checks of the plainest kernel in their order, and `comparing.py` the others'.
"""
