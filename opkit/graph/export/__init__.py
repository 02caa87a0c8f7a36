"""`graph.to_onnx`: from a graph of any dialect to an ONNX model.

`model` walks the graph, and `builder` collects the ONNX nodes. An ONNX node is written back by
`onnx_nodes`. `saving` writes the files.
"""
