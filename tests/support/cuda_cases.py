"""Many small kernel bodies in one kernel, so that they are compiled once."""

import pytest
from optional_packages import oracle

import opkit as ok
from opkit.backends.cuda import nvrtc


class Cases:
    """Each body gets one line of the source, after the statements in `start`."""

    def __init__(self, top, parameters, start, bodies):
        self.bodies = list(bodies)
        head = f"{top}\n__global__ void k(int which, {parameters}) {{\n{start}\n"
        rows = [
            f"if (which == {i}) {{ {' '.join(body.split())} }}\n"
            for i, body in enumerate(self.bodies)
        ]
        self.source = f"{head}{''.join(rows)}}}"
        self.kernel = ok.cuda.Kernel(self.source, "k")
        self._first_line = head.count("\n") + 1

    def launch(self, body, grid, block, *arguments, **options):
        return self.kernel.launch(grid, block, self.bodies.index(body), *arguments, **options)

    def profile(self, body, grid, block, *arguments):
        return self.kernel.profile(grid, block, self.bodies.index(body), *arguments)

    def compile_with_nvrtc(self):
        """Skips the test if NVIDIA's headers for this source are not installed."""
        oracle("cuda"), oracle("cuda.pathfinder")
        try:
            assert nvrtc.compile_kernel(self.source, "k", 80, ptx=True).code
        except ok.CompileError as error:
            if "pip install" not in str(error):
                raise
            pytest.skip(str(error).splitlines()[-1])

    def line(self, body):
        return self._first_line + self.bodies.index(body)

    def name(self, body):
        return f"{self.bodies.index(body)} {' '.join(body.split())[-40:]}"
