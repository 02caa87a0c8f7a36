"""How Python spells an operator: as a function, `ok.exp(x)`, and as a method, `x.exp()`.

PyTorch calls these an operator's variants. Both lead to the dispatcher, as `ok.ops.aten.exp` does.

  function.py    takes PyTorch's argument forms, and picks the overload
  generate.py    writes the names (aten.py) and the types (.pyi) of all variants from the registry
  functional.py  the functions that are no operator, or whose Python form is not the schema's
  methods.py     the same for methods, and Python's own operators such as `a + b`
"""
