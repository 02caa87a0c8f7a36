"""The CUDA library on a real GPU, against the device's copy bandwidth and against CuPy.

    python benchmarks/gpu.py

This is the last part of `opkit doctor --gpu`; the cases and their targets are in
opkit/testing/gpu/benchmark.py. The exit status is 1 if a result is wrong or a target is missed, and
2 if there is no GPU. `--device sim` rehearses on the simulator against NumPy: it checks the
results, but its times say nothing about a GPU, so it gives no verdicts.
"""

import argparse
import sys

import opkit as ok
from opkit.testing.gpu.isolation import Isolated
from opkit.testing.gpu.report import Report


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=["cuda", "sim"], default="cuda")
    with Isolated() as process:
        report = Report(parser.parse_args(arguments).device, process)
        try:
            report.machine()
        except ok.DeviceError as error:
            print(error, file=sys.stderr)
            return 2
        report.speed()
    return int(bool(report.failed or report.missed))


if __name__ == "__main__":
    sys.exit(main())
