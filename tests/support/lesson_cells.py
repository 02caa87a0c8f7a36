"""A lesson's code cells as Python, with IPython's magics turned into the calls that they mean."""

import ast

import nbformat
from IPython.core.inputtransformer2 import TransformerManager


def syntax_trees(file):
    cells = nbformat.read(file, as_version=4).cells
    as_python = TransformerManager().transform_cell
    return [ast.parse(as_python(cell.source)) for cell in cells if cell.cell_type == "code"]
