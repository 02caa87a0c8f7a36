"""`graph.compare`: find the first node at which a graph leaves a reference.

| Module | Its job |
|---|---|
| driver.py | `compare` itself, which runs both sides |
| checker.py | checks each matched value and blames a node |
| matching.py | which inputs, values and outputs of the two sides correspond |
| references.py | the values that ONNX Runtime computes. PyTorch's come from `torch_export` |
| recording.py | a run that keeps every value, and the regions that are run again |
| rounding.py | how far rounding and quantization can move a region's result |
| difference.py | how two arrays differ, and whether rounding explains it |
| weights.py | wrong elements of a weight, which no result may show |
| report.py | the result |
"""
