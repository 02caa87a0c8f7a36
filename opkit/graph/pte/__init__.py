"""From an ExecuTorch program, a `.pte` file, to a graph of aten nodes. It needs no ExecuTorch.

| Module | Its job |
|---|---|
| importer.py | `from_pte`, which leads the others |
| flatbuffer.py | the binary format |
| files.py | reads and checks `.pte` and `.ptd` files |
| method.py | what they hold: values and instructions, and from those the kernel keys |
| translator.py | each instruction becomes a node; jumps become branches, or are unrolled |
| memory.py | what each place of the arena holds, which reveals the views and the state |
| calls.py | finds the functional overload for an `out=` call |
| quantized.py | the `quantized_decomposed` operators |
| sizes.py | which lengths are dynamic, and their bounds |
| plan.py | the file's memory plan |
"""
