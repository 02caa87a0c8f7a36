"""Errors, dtypes, dimensions, layouts, descriptors, storage and the tensor."""
