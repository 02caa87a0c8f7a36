"""`graph.to_onnx`: from a graph of any dialect to an ONNX model.

`model` and `nodes` walk the graph, and `builder` collects what they write. `onnx_nodes` writes an
ONNX node back. `translator` traces any other node, down to the calls that have a translation in
`aten/`. Those are written over `terms`. `numbers` has sizes and checks, and `saving` the files.
"""
