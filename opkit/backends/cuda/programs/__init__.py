"""Whole CUDA programs: host code runs as a process, and its kernels on the simulator.

1. build.py compiles each .cu file twice, as nvcc does, with help from spelling.py. host_checks.py
   adds the checks to the host's code, and standard_library.py links it with client.cpp.
2. Each call of the runtime API goes through a pipe (process.py) to the method of the same name in
   runtime_api.py.
3. memory.py keeps the allocations. A device pointer names a region of the simulator, so it cannot
   be mistaken for the host's, and an overrun cannot land in a neighbour.
4. At a kernel's first launch device_code.py has it instrumented, and context.py runs it.
5. streams.py knows which work the host has waited for, and so what it may touch.
"""
