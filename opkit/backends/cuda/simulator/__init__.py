"""The "sim" driver: it runs CUDA C++ on the CPU, and checks every access. See docs/simulator.md.

1. compiler.py runs Clang's CUDA front end with the headers in include/. diagnostics.py refuses what
   the simulator does not model, and ptx.py turns inline PTX into ordinary instructions.
2. instrument.py rewrites each access in the LLVM IR as a call that carries its source line.
   shadows.py follows undefined values wherever dataflow.py finds that one can arrive,
   control_flow.py finds the ways to each barrier, and flops.py counts the arithmetic.
   translate.py makes the result IR for this machine, which compiler.py builds into a library.
3. driver.py sends each launch to worker.py, a child process that maps the same memory as Python
   does (heap.py). regions.py gives each argument and variable its addresses.
4. runtime/ runs each thread on a fiber, and holds the checks and the counters. An access that is
   plainly right takes a short way through them (windows.h, tiles.py), and leaves the same history.
5. reports.py turns a fault into a message, in the words of fault_texts.py.
"""
