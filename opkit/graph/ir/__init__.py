"""The graph itself: nodes, values and shapes, and the interpreter that executes them."""
