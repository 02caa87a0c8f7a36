"""ONNX models.

`files` reads a model and `importer` turns it into a graph. `dialect` answers the questions that
inference and the compiler ask about its nodes, and `calls` finds the function for each in `table`.
Those functions are in `ops/`.
"""
