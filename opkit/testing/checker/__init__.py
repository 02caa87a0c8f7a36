"""How `check_op` works. Start with `check_op.py` and `runner.py`.

It is property-based testing: `generate.py` makes cases, `checks/` holds the properties, and
`suites.py` pairs the two. `shrink.py` makes a failing case small, and `report.py` tells the user.
"""
