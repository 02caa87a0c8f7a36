"""No advice puts a second CuPy over the one that is installed."""

import re
from importlib import metadata

import pytest

from opkit.backends.cuda import installation

ADVICE = installation.cupy_advice, installation.nvrtc_advice, installation.cuda12_advice


@pytest.fixture
def install(tmp_path, monkeypatch):
    def only(*names):
        for name in names:
            (tmp_path / name).mkdir()
            (tmp_path / name / "METADATA").write_text(f"Name: {name}\nVersion: 1\n", "utf-8")
        found = [metadata.Distribution.at(tmp_path / name) for name in names]
        monkeypatch.setattr(metadata, "distributions", lambda: found)

    return only


@pytest.mark.parametrize("advise", ADVICE)
@pytest.mark.parametrize(
    "there", ["cupy-cuda12x", "cupy-cuda13x", "cupy-cuda11x", "cupy", "cupy-cuda12x cupy-cuda13x"]
)
def test_following_it_leaves_one_cupy(install, advise, there):
    install(*there.split())
    left = set(there.split())
    for verb, words in re.findall(r"`pip (\w+) ([^`]*)`", advise()):
        named = {f"cupy-cuda{version}x" for version in re.findall(r"cuda(1\d)", words)}
        left = left | named if verb == "install" else left - set(words.split())
    assert len(left) <= 1


def test_nvrtc_is_of_the_same_cuda_as_cupy(install):
    install("cupy_cuda12x", "cupyx-other")
    assert "nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12`" in installation.nvrtc_advice()


def test_with_no_cupy_it_is_the_extra(install):
    install()
    assert "pip install '.[cuda13]'" in installation.cupy_advice()


def test_colab_without_cupy_needs_a_gpu_and_no_install(install):
    install("google-colab")
    assert "Change runtime type" in installation.cupy_advice()
    assert "pip" not in installation.cupy_advice()
