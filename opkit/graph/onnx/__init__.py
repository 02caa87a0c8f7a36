"""ONNX: its files, importing a model as a graph, and its operators."""
