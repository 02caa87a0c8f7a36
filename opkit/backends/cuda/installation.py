"""What to install for the "cuda" device, given what is installed already.

CuPy has a package for each version of CUDA. They all write into one folder, so pip lets a second
one break the first. No advice here adds a CuPy without removing the one that is there.
"""

import re
from importlib import metadata

_NVRTC_PACKAGES = {
    12: "nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12",
    13: "nvidia-cuda-nvrtc nvidia-cuda-runtime",
}


def installed(pattern: str) -> dict[str, str]:
    """The version of each installed package whose whole name matches."""
    packages = [(str(each.name).replace("_", "-"), each) for each in metadata.distributions()]
    return dict(sorted({(n, each.version) for n, each in packages if re.fullmatch(pattern, n)}))


def cupy_packages() -> dict[str, str]:
    """There should be one. conda's, and one that was built from source, are called "cupy"."""
    return installed(r"cupy(-cuda\d+x?|-rocm.*)?")


def cupy_advice() -> str:
    """For when CuPy does not import."""
    if names := " ".join(cupy_packages()):
        return f"Remove what is there with `pip uninstall {names}`, then install one CuPy afresh."
    if installed("google-colab"):
        return "Colab has CuPy where it has a GPU: choose one under Runtime > Change runtime type."
    return "In the checkout, run `pip install '.[cuda13]'`, or '.[cuda12]' for an older driver."


def nvrtc_advice() -> str:
    """For when NVRTC or its headers are not found."""
    names = list(cupy_packages())
    if len(names) != 1:
        return cupy_advice()
    for version, packages in _NVRTC_PACKAGES.items():
        if names == [f"cupy-cuda{version}x"]:
            return f"For {names[0]}, run `pip install 'cuda-pathfinder>=1.3.3' {packages}`."
    return f"Install cuda-pathfinder, and the CUDA toolkit that {names[0]} was built for."


def cuda12_advice() -> str:
    """For a card or a driver that is too old for CUDA 13."""
    newer = " ".join(installed(r"cupy-cuda13x|nvidia-cuda-(nvrtc|runtime)"))
    first = f"Run `pip uninstall {newer}`, then" if newer else "In place of CUDA 13,"
    if cupy_packages().keys() - {"cupy-cuda12x", "cupy-cuda13x"}:
        return f"{first} install CUDA 12 and replace your CuPy with a build for it."
    return f"{first} `pip install cupy-cuda12x {_NVRTC_PACKAGES[12]}`."
